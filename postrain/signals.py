"""Requests to stop: the signals that a terminal, a shell or a scheduler sends."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

REQUEUE_STATUS = 75
CTRL_C_STATUS = 130
DEADLINE_VARIABLE = "POSTRAIN_DEADLINE"  # when the scheduler ends the job
_FROM_KEYS = (signal.SIGINT, signal.SIGQUIT)
_FROM_TERMINAL = (*_FROM_KEYS, signal.SIGHUP)
_TIME_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)  # launch/slurm.sh asks for the first
STOPS = (*_FROM_TERMINAL, signal.SIGTERM, *_TIME_WARNINGS)
_received: list[int] = []
_deferring: list[bool] = []  # one for each `caught` that is open
_progress = threading.Event()


class StopRequested(Exception):
    """Unwinds the work under way after a signal, so that the run can be saved. `caught` ends it as `Interrupted`."""


class Interrupted(KeyboardInterrupt):
    """Training has stopped, and saved, on a signal or before its time limit. `status` is the exit status to end with.

    It is a `KeyboardInterrupt`, so that `except Exception` around a run does not swallow it:

        try:
            train(config)
        except Interrupted as stop:
            sys.exit(stop.status)  # 75 asks the launch scripts to requeue the job
    """

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def pending() -> bool:
    """Returns whether a signal has asked the run to stop."""
    return bool(_received)


def raise_if_pending() -> None:
    if _received:
        raise StopRequested


def note_progress() -> None:
    """Records that this process has saved something that the next job would not have to do again."""
    _progress.set()


def out_of_time(message: str) -> Interrupted:
    """Asks for the job to be requeued, unless it got nowhere in its time: so would the next one, for ever."""
    if _progress.is_set() or not os.environ.get(DEADLINE_VARIABLE):
        return Interrupted(REQUEUE_STATUS, message)
    advice = "Raise its time limit, have it warned later, or make a step shorter."
    return Interrupted(1, f"{message}\nError: This job had no time to save a step, so it is not requeued. {advice}")


def _handle(number: int, _frame: object) -> None:
    first = not _received
    insists = number in _FROM_KEYS and any(key in _received for key in _FROM_KEYS)
    _received.append(number)
    if insists or (first and not _deferring[-1]):
        raise KeyboardInterrupt
    if first:
        hint = b" Ctrl-C again stops it at once." if number in _FROM_KEYS else b""
        with suppress(OSError):  # not print(), which this handler may have interrupted
            os.write(2, b"Saving before the run stops.%b\n" % hint)


def _ignore(*_: object) -> None:
    """Does nothing. Unlike SIG_IGN, this is not passed on to the programs that a process starts."""


def ignore() -> None:
    for number in STOPS:
        signal.signal(number, _ignore)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)


def _reset_after_fork() -> None:
    """Restores the default handlers, so that a reward or an environment can terminate a process that it has forked."""
    for number in STOPS:
        if signal.getsignal(number) in (_handle, _ignore):
            signal.signal(number, signal.SIG_DFL)


os.register_at_fork(after_in_child=_reset_after_fork)


def _interruption(message: str) -> Interrupted:
    for number in _FROM_TERMINAL:
        if number in _received:
            return Interrupted(128 + number, message)  # as a shell reports it
    return Interrupted(REQUEUE_STATUS, message) if signal.SIGTERM in _received else out_of_time(message)


@contextmanager
def caught(defer: bool) -> Iterator[None]:
    """Ends in `Interrupted` if a signal came. With `defer` the block goes on, and is to watch `pending`."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _deferring.append(defer)
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    heeded = [number for number in STOPS if not (under_nohup and number == signal.SIGHUP)]
    handlers = {number: signal.signal(number, _handle) for number in heeded}
    try:
        yield
        raise_if_pending()
    except (Exception, KeyboardInterrupt) as error:
        if not _received or isinstance(error, Interrupted):
            raise
        fault = "" if isinstance(error, StopRequested | KeyboardInterrupt) else f"Error: {error}\n"
        message = f"{fault}Stopped by {signal.Signals(_received[0]).name}."
        stop = _interruption(message)
        for note in getattr(error, "__notes__", ()):
            stop.add_note(note)
        raise stop from error
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        _deferring.pop()
        if not _deferring:
            _received.clear()


@contextmanager
def shielding() -> Iterator[None]:
    """Processes started in this block never see these signals, and a handler that it installs is taken back."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    handlers = {number: signal.getsignal(number) for number in STOPS}
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
