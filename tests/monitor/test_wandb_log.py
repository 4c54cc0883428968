import sys
import threading
from contextlib import closing
from unittest.mock import MagicMock

import pytest

from postrain.config import Config, changed
from postrain.monitor.wandb_log import WandbLog
from postrain.store.run_folder import RunFolder

RECORD = {"prompt": [{"role": "user"}], "completion": "a", "reward": 1.0, "advantage": 0.0, "finish_reason": "stop"}


def log_a_step(folder):
    with closing(WandbLog(changed(Config(), {"wandb.project": "test"}), RunFolder(folder), "the-sweep")) as log:
        log.log(1, {"reward/mean": 0.5})
        log.log_samples(1, [RECORD])


def test_without_a_login_it_is_offline_and_a_resume_is_the_same_run(tmp_path, monkeypatch, capsys):
    for name in ("WANDB_API_KEY", "WANDB_MODE", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    identities = []
    for _ in range(2):
        log_a_step(tmp_path)
        identities.append((tmp_path / "wandb/id").read_text())
    printed = capsys.readouterr().out
    assert "offline" in printed
    assert "stopped" not in printed
    assert {path.stem for path in tmp_path.glob("wandb/offline-run-*/*.wandb")} == {
        f"run-{each}" for each in identities
    }
    assert len(set(identities)) == 1
    content = max(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert all(word in content for word in (b"the-sweep", b"reward/mean", b"samples"))


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_no_fault_in_wandb_reaches_the_caller(tmp_path, monkeypatch, capsys, fault):
    released = threading.Event()
    broken = MagicMock(
        **{"init.side_effect": OSError("down") if fault == "raises" else lambda **_: released.wait() and MagicMock()}
    )
    monkeypatch.setitem(sys.modules, "wandb", broken)
    monkeypatch.setattr("postrain.monitor.wandb_log._CLOSE_SECONDS", 1)
    log_a_step(tmp_path)
    assert broken.init.called
    assert ("training goes on: down" in capsys.readouterr().out) == (fault == "raises")
    released.set()
