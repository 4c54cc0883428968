"""A user's file runs in one version, with its own imports and processes."""

import pickle
import shutil
import sys
from concurrent.futures import CancelledError
from types import ModuleType

import psutil
import pytest

from postrain.errors import PostrainError
from postrain.tasks import user_code
from tests.support.tasks import judged

IMPORTING = """
import importlib, multiprocessing, os, sys
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "lib"))
import helper
def values(_=None):
    import lazy, shared, taken
    from parts.inner import deep
    computed = importlib.import_module("comp" + "uted")
    return {{{n}, helper.N, lazy.N, shared.N, taken.N, deep.N, computed.N}}
def value(_=None):
    (only,) = values()
    return only
def score(completions):
    return [os._exit(1) if text == "die" else value() for text in completions]
def in_children(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.map(value, [0]) + pool.map(helper.get, [0])
def parallel(completions):
    return [sum(in_children(method)) for method in completions]
"""


def project(folder, n):
    """Writes a reward whose every module says `n`."""
    for name in ("helper", "lazy", "lib/shared", "taken", "parts/inner/deep", "computed"):
        (path := folder / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"N = {n}\ndef get(_): return N\n")
    (folder / "mine.py").write_text(IMPORTING.format(n=n))
    return f"{folder}/mine.py"


def test_workers_that_start_later_run_the_version_from_the_start(task, tmp_path):
    made = task(reward__fn=f"{project(tmp_path / 'a', 1)}:score", reward__max_failures=1.0, reward__workers=2)
    project(tmp_path / "a", 100)
    assert [each.reward for each in judged(made, ["a", "b", "die", "c"], group_size=1)] == [1, 1, None, 1]
    shutil.rmtree(tmp_path / "a")
    assert [each.reward for each in judged(made, ["die", "die", "a"], group_size=1)] == [None, None, 1]


def test_functions_in_two_folders_have_their_own_modules_also_in_processes_that_they_start(task, tmp_path):
    made = task(reward__fn=[f"{project(tmp_path / name, n)}:parallel" for name, n in (("a", 1), ("b", 10))])
    project(tmp_path / "a", 100)
    for each in judged(made, ["spawn", "fork", "forkserver"]):
        assert each.parts == {"parallel_1": 2, "parallel_2": 20}


def test_each_arms_environment_has_its_own_modules_and_leaves_the_drivers_alone(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "taken", taken := ModuleType("taken"))
    project(tmp_path / "cwd", 1000)
    monkeypatch.syspath_prepend(tmp_path / "cwd")  # as `python -m` does
    first = user_code.load(f"{project(tmp_path / 'a', 1)}:value", "env.cls")
    second = user_code.load(f"{project(tmp_path / 'b', 2)}:value", "env.cls")
    edited = user_code.load(f"{project(tmp_path / 'a', 3)}:value", "env.cls")
    assert [first(), second(), edited(), first()] == [1, 2, 3, 1]
    assert pickle.loads(pickle.dumps(first)) is first
    assert sys.modules["taken"] is taken
    assert user_code.load(f"{tmp_path}/b/mine.py:in_children", "env.cls")("spawn") == [2, 2]


def test_a_file_with_the_name_of_a_library_can_import_that_library(tmp_path):
    (tmp_path / "math.py").write_text("")
    (tmp_path / "yaml.py").write_text("import math, yaml\ndef score(): return math.sqrt(yaml.safe_load('4'))")
    assert user_code.load(f"{tmp_path}/yaml.py:score", "reward.fn")() == 2


def test_a_library_wins_over_a_file_beside_the_reward_and_the_console_says_so_once(task, tmp_path, capfd):
    for name in ("regex", "string", "colorsys", "wave"):
        (tmp_path / f"{name}.py").write_text("mine = 1")
    source = """
import os, regex, string
def score(completions):
    import colorsys, string
    assert colorsys.ONE_THIRD
    return [os._exit(1) if text == "die" else len(regex.findall(".", string.digits)) for text in completions]
"""
    made = task(reward=source, reward__max_failures=1.0, reward__workers=1)
    assert [each.reward for each in judged(made, ["die", "a"], group_size=1)] == [None, 10]
    console = capfd.readouterr().err
    assert [console.count(f"{tmp_path}/{name}.py") for name in ("regex", "string", "colorsys", "wave")] == [1, 1, 1, 0]
    with pytest.raises(PostrainError, match="cannot import name 'mine'"):
        task(reward="from wave import mine")
    assert f"{tmp_path}/wave.py" in capfd.readouterr().err


def test_a_folder_that_the_file_puts_first_on_the_path_wins_over_a_library(task, tmp_path):
    (tmp_path / "wave.py").write_text("N = 3")
    source = f"import sys\nsys.path.insert(0, '{tmp_path}')\nimport wave\ndef score(completions): return [wave.N]"
    assert judged(task(reward=source), "a")[0].reward == 3


def test_a_file_sees_changes_to_the_builtins(task, tmp_path):
    source = """
from unittest.mock import patch
def passes(code):
    printed = []
    with patch("builtins.input", lambda: "5"), patch("builtins.print", printed.append), patch("builtins.open", None):
        exec(code, {})
        return printed == [10] and open is None
def score(completions):
    return list(map(passes, completions))
"""
    programs = ["print(2 * int(input()))", "print(3)"]
    assert [each.reward for each in judged(task(reward=source), programs)] == [1, 0]
    assert user_code.load(f"{tmp_path}/mine.py:score", "env.cls")(programs) == [1, 0]


def test_a_warning_of_an_import_points_at_the_importing_file(tmp_path):
    (tmp_path / "aged.py").write_text("import warnings\nwarnings.warn('old', stacklevel=2)")
    (tmp_path / "mine.py").write_text("def score(): import aged")
    with pytest.warns(UserWarning, match="old") as caught:
        user_code.load(f"{tmp_path}/mine.py:score", "env.cls")()
    assert caught[0].filename == f"{tmp_path}/mine.py"


def test_closing_ends_the_workers_and_their_children(task):
    source = """
import os, subprocess
def score(completions):
    return [os.getpid(), *(subprocess.Popen(["sleep", "60"], start_new_session=new).pid for new in (False, True))]
"""
    made = task(reward=source)
    processes = [psutil.Process(int(each.reward)) for each in judged(made, "abc")]
    made.reward.close()
    made.reward.close()
    alive = psutil.wait_procs(processes, timeout=1)[1]
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
    with pytest.raises(CancelledError):
        judged(made, "abc")
