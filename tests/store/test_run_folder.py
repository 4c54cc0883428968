import io
import resource

import pytest

from postrain.config import Config
from postrain.errors import PostrainError
from postrain.monitor.console import printable, say
from postrain.store.run_folder import RunFolder


def test_a_resume_forgets_later_steps_and_a_torn_line(tmp_path):
    folder = RunFolder(tmp_path)
    folder.begin(Config(), 0)
    for step in range(4):
        folder.log_metrics(step, {"loss": step})
        folder.log_samples(step + 1, [{"completion": "a"}])
    folder.metrics.write_text(folder.metrics.read_text() + '{"step": 4, "lo')
    folder.begin(Config(), 2)
    folder.log_metrics(3, {"loss": 9})
    assert [(line["step"], line["loss"]) for line in folder.read_metrics()] == [(0, 0), (1, 1), (2, 2), (3, 9)]
    assert sorted(path.name for path in (tmp_path / "samples").iterdir()) == ["step_000001.jsonl", "step_000002.jsonl"]


def test_a_folder_with_someone_elses_config_is_refused(tmp_path):
    (tmp_path / "config.yaml").write_text("mine: 1")
    with pytest.raises(PostrainError, match="not the folder of a run"):
        RunFolder(tmp_path).refuse_foreign()


def test_terminal_escapes_are_shown_as_text(capsys):
    say("a\x1b[2J\x9b\rb")
    assert capsys.readouterr().out == "a\\x1b[2J\\x9b\\rb\n"


def test_only_the_terminal_escapes_what_its_encoding_lacks(monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    say("é")
    assert (terminal.buffer.getvalue(), printable("é")) == (b"\\xe9\n", "é")


def test_a_last_line_that_lacks_only_its_newline_is_kept(tmp_path):
    (folder := RunFolder(tmp_path)).metrics.write_text('{"step": 1}\n{"step": 2}')
    assert folder.read_metrics() == [{"step": 1}, {"step": 2}]


def test_a_line_that_does_not_fit_on_the_disk_is_taken_back(tmp_path):
    folder = RunFolder(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    folder.begin(Config(), 0)
    folder.log_metrics(1, {"loss": 1})
    before = folder.metrics.read_text()
    with pytest.raises(PostrainError, match=r"Cannot write .*metrics\.jsonl"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 5, limits[1]))
            folder.log_metrics(2, {"loss": 2})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert folder.metrics.read_text() == before
