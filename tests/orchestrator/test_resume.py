"""Where a run goes on from, and with which changes. No engine is started."""

import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from postrain.errors import PostrainError
from postrain.models import folders
from postrain.models.weights import BaseWeights
from postrain.orchestrator.job import Job
from postrain.run import train
from postrain.store.checkpoints import SavedPart, file_checksum, read_manifest, write_manifest
from postrain.store.run_folder import EVAL_PENDING, RunFolder
from tests.support.models import rewrite
from tests.support.stored import FORMAT_1, STORED_RUN, stored_config


@pytest.fixture
def run(tmp_path):
    """The stored run, which also has a checkpoint for step 3."""
    folder = RunFolder(shutil.copytree(STORED_RUN, tmp_path / "run"))
    folder.begin(stored_config(folder.path), 2)
    manifest = read_manifest(folder.checkpoint(2))
    newest = shutil.copytree(folder.checkpoint(2), folder.checkpoint(3))
    part = SavedPart({path.name: file_checksum(path) for path in newest.glob("*.safetensors")}, {})
    write_manifest(newest, replace(manifest, progress=replace(manifest.progress, step=3)), [part])
    folder.log_metrics(3, {EVAL_PENDING: 1, "loss": 1})
    return folder


@pytest.mark.parametrize("name", ["checkpoint.json", "digests.json", "shard-00002-model-00001-of-00001.safetensors"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_a_damaged_checkpoint_falls_back_loudly_and_is_set_aside(run, capsys, name, damage):
    damage(run.checkpoint(3) / name)
    job = Job(stored_config(run.path))
    assert job.start.resume.folder == run.checkpoint(2)
    printed = capsys.readouterr().out
    assert name in printed
    assert "Falling back to step_000002" in printed
    run.begin(job.config, job.start.progress.step)
    assert sorted(path.name[:19] for path in run.path.glob("checkpoints/*")) == ["damaged_step_000003", "step_000002"]
    assert [line["step"] for line in run.read_metrics()] == [1, 2]


def test_a_run_without_a_whole_checkpoint_does_not_start_afresh(run):
    for path in run.path.glob("checkpoints/*/digests.json"):
        path.write_text("{ }")
    with pytest.raises(PostrainError, match="No checkpoint before it is whole"):
        Job(stored_config(run.path))


def test_a_newer_format_is_not_taken_for_damage(run):
    (run.checkpoint(3) / "checkpoint.json").write_text('{"format_version": 2}')
    with pytest.raises(PostrainError, match="has checkpoint format 2"):
        Job(stored_config(run.path))


def test_changed_settings_are_shown(run, capsys):
    Job(stored_config(run.path))
    assert "Changed" not in capsys.readouterr().out
    Job(stored_config(run.path, "optim.lr=0.5", "run.steps=9", "optim.schedule.decay=linear"))
    printed = capsys.readouterr().out
    assert '\n  run.steps: 6 -> 9\n  optim.lr: 0.01 -> 0.5\n  optim.schedule.decay: "none" -> "linear"\n' in printed
    assert "optim.schedule.end=6 keeps it" in printed


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run.seed=1", "run.seed=0"),
        ("lora.rank=2", "Set lora.rank=1"),
        ("lora.targets=[o_proj]", r"Set lora.targets=\[experts,o_proj\]"),
        ("data.train=reasoning_gym:basic_arithmetic", "another data.train.*lora.init_from=.*step_000003"),
    ],
)
def test_what_cannot_be_continued_is_refused_and_changes_nothing(run, override, message):
    before = {path: path.read_bytes() for path in run.path.rglob("[!.]*") if path.is_file()}
    with pytest.raises(PostrainError, match=message):
        train(stored_config(run.path, override))
    assert {path: path.read_bytes() for path in run.path.rglob("[!.]*") if path.is_file()} == before


def test_the_same_weights_under_another_config_are_another_base(run, tmp_path):
    original = folders.locate("tiny-glm")
    other = rewrite(original, tmp_path / "model", change_config=lambda config: config.update(routed_scaling_factor=2.0))
    fingerprint = BaseWeights(other).fingerprint()
    Job(stored_config(run.path)).require_base(fingerprint)
    with pytest.raises(PostrainError, match=r"another base model.* Its experts\.scale was 2\.5"):
        Job(stored_config(run.path, f"model.path={other}")).require_base(fingerprint)


def test_data_may_move_and_an_edit_is_pointed_out(run, tmp_path, capsys):
    moved = shutil.copyfile(FORMAT_1 / "prompts.jsonl", tmp_path / "moved.jsonl")
    run.begin(Job(config := stored_config(run.path, f"data.train={moved}")).config, 3)
    assert "Warning" not in capsys.readouterr().out
    moved.write_text(moved.read_text().partition("\n")[2])
    assert Job(config).start.progress.step == 3
    assert "the training data has changed" in capsys.readouterr().out


def test_what_may_not_be_read_or_shown_as_it_was_meant_is_said_at_the_start(tmp_path, capsys):
    (tmp_path / "rows.tsv").write_text('prompt\ttools\t\n1 + 1\t[{"name": "f", "parameters": {}}]\tchecked\n')
    Job(stored_config(tmp_path / "run", f"data.train={tmp_path}/rows.tsv"))
    printed = capsys.readouterr().out
    assert "line 2 has 'checked' in a column without a name" in printed
    assert "line 2: The model does not see the row's tools" in printed


def test_a_run_is_not_finished_until_its_last_evaluation_is(run):
    assert not Job(stored_config(run.path, "run.steps=3")).finished
    run.log_evaluation(3, {"eval/reward": 0.5})
    assert run.read_metrics()[2:] == [{"step": 3, "loss": 1, "eval/reward": 0.5}]
    assert Job(stored_config(run.path, "run.steps=3")).finished


HOLDER = """
import sys
from postrain.store.run_folder import RunFolder
with RunFolder(sys.argv[1]).locked():
    print(flush=True)
    input()
"""


def test_a_second_run_is_refused_until_the_first_is_killed(run, capsys):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, run.path], **pipes) as first:
        first.stdout.readline()
        with pytest.raises(PostrainError, match="Another run is using"):
            train(stored_config(run.path, "run.steps=1"))
        first.kill()
    run.log_evaluation(3, {})
    train(stored_config(run.path, "run.steps=1"))
    assert "at step 3 already" in capsys.readouterr().out


def test_a_mistake_leaves_no_folder(tmp_path):
    with pytest.raises(PostrainError, match="no file"):
        train(stored_config(tmp_path / "runs/new", "data.train=nowhere.jsonl"))
    assert not any(tmp_path.iterdir())
