"""Which checkpoints a run trusts after a logprob that is not finite. tests/end_to_end has the real endings."""

import pytest

from postrain.orchestrator.ending import DIVERGED, last_sound_version
from postrain.store.run_folder import RunFolder


def folder_after(path, lines):
    folder = RunFolder(path)
    folder.metrics.touch()
    for step, line in enumerate(lines, 1):
        folder.log_metrics(step, line)
    return folder


@pytest.mark.parametrize(
    ("lines", "sound"),
    [
        ([{"staleness": 0}] * 3, 2),
        ([{"staleness": 0}] * 2 + [{"staleness": 0, "time/eval": 1}], 3),
        ([{"staleness": age} for age in (0, 1, 2, 3)], 0),
        ([{"staleness": age, "staleness_min": 0} for age in (0, 1, 2, 3)], 3),
    ],
)
def test_an_adapter_is_sound_only_if_it_or_a_later_one_has_sampled(tmp_path, lines, sound):
    assert last_sound_version(folder_after(tmp_path, lines), start=0) == sound


def test_a_faulty_sampler_does_not_cost_a_checkpoint_at_every_attempt(tmp_path):
    folder = folder_after(tmp_path, [{"staleness": 0}] * 20)
    folder.checkpoint(30).mkdir(parents=True)
    folder.set_aside(DIVERGED, after=29)
    assert last_sound_version(folder, start=20) == 20
