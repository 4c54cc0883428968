import signal
import threading

import pytest

from postrain import signals
from postrain.monitor.console import reported

STATUSES = {"HUP": 129, "INT": 130, "QUIT": 131, "TERM": 75, "USR1": 75, "USR2": 75, "XCPU": 75}


@pytest.fixture(autouse=True)
def with_a_terminal():
    """The tests themselves may run under nohup."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize(("number", "status"), [(signal.Signals[f"SIG{name}"], STATUSES[name]) for name in STATUSES])
@pytest.mark.parametrize("defer", [False, True])
def test_a_signal_ends_the_program_with_its_status_at_once_or_after_the_block(number, status, defer):
    before = signal.getsignal(number)
    went_on = False
    with pytest.raises(SystemExit) as end, reported(), signals.caught(defer=False), signals.caught(defer):
        signal.raise_signal(number)
        went_on = signals.pending()
    assert (end.value.code, went_on) == (status, defer)
    assert (signal.getsignal(number), signals.pending()) == (before, False)


@pytest.mark.parametrize(("number", "waits"), [(signal.SIGTERM, True), (signal.SIGHUP, True), (signal.SIGINT, False)])
def test_only_a_second_ctrl_c_does_not_wait_for_the_save(number, waits):
    saved = False
    with pytest.raises(signals.Interrupted), signals.caught(defer=True):
        signal.raise_signal(number)
        signal.raise_signal(number)
        saved = True
    assert saved == waits


@pytest.mark.parametrize(
    ("number", "progressed", "status"),
    [(signal.SIGUSR1, False, 1), (signal.SIGUSR1, True, 75), (signal.SIGTERM, False, 75)],
)
def test_a_job_that_is_warned_of_its_end_is_requeued_only_if_it_has_saved(monkeypatch, number, progressed, status):
    monkeypatch.setenv("POSTRAIN_DEADLINE", "1800000000")
    monkeypatch.setattr(signals, "_progress", threading.Event())
    with pytest.raises(signals.Interrupted) as stop, signals.caught(defer=True):
        signal.raise_signal(number)
        if progressed:
            signals.note_progress()
    assert stop.value.status == status
    assert ("is not requeued" in str(stop.value)) == (status == 1)


def test_a_run_under_nohup_goes_on_when_its_terminal_closes():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with signals.caught(defer=True):
        signal.raise_signal(signal.SIGHUP)
        assert not signals.pending()
