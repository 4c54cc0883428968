"""What a long phase shows, in a log and on a terminal."""

import io
import re
import time

import pytest

from postrain.monitor.console import say
from postrain.support import progress as module
from postrain.support.progress import Tally, progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def wait_for(stream, text):
    deadline = time.monotonic() + 30
    while text not in stream.getvalue():
        assert time.monotonic() < deadline, stream.getvalue()
        time.sleep(0.01)


@pytest.mark.parametrize(("expected_s", "left"), [(None, r"\dm\d\ds"), (7230, "2h00m")])
def test_a_log_gets_whole_lines_with_the_time_left(monkeypatch, expected_s, left):
    monkeypatch.setattr(module, "FIRST_LINE_S", 0.05)
    monkeypatch.setattr("sys.stderr", log := io.StringIO())
    with progress("Sampling", lambda: (1, 101), "episodes", expected_s):
        wait_for(log, "\n")
    assert re.fullmatch(rf"(Sampling: 1 of 101 episodes, 0m\d\ds, about {left} left\n)+", log.getvalue())
    assert "about 0m00s" not in log.getvalue()


def test_a_short_phase_leaves_no_line(capsys):
    with progress("Loading", Tally()):
        time.sleep(0.1)
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_one_line_that_makes_way_for_messages_and_is_gone_afterwards(monkeypatch):
    monkeypatch.setattr(module, "FIRST_LINE_S", 0.05)
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    monkeypatch.setattr("sys.stdout", terminal)
    with progress("Loading", tally := Tally()):
        for number in tally.over(range(4)):
            wait_for(terminal, f"Loading: {25 * number}%")
            say(f"Message {number}")
        wait_for(terminal, "100%")
    screen = [line.rpartition("\r\x1b[K")[2] for line in terminal.getvalue().split("\n")]
    assert screen == [*(f"Message {number}" for number in range(4)), ""]
