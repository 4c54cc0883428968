"""Remote calls are typed: mypy holds each against the class that runs in the actor."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
HEAD = """
from postrain.cluster.calls import call_hosts
from postrain.cluster.engines import Engines

def drive(engines: Engines) -> None:
"""
RIGHT = [
    "steps: list[dict[str, float]] = engines.trainers.run(lambda rank: rank.train_step([], 1))",
    "engines.samplers.start(lambda rank: rank.load_adapter(1, range(2)))",
    "call_hosts(engines.actors, lambda host: host.use_threads(2))",
]
WRONG = {
    "engines.trainers.updaet([], 1)": "attr-defined",
    "engines.trainers.update([], step='1')": "arg-type",
    "engines.trainers.run(lambda rank: rank.train_stpe([], 1))": "attr-defined",
    "engines.trainers.run(lambda rank: rank.train_step([]))": "call-arg",
    "engines.trainers.run(lambda rank: rank.finish_save(True))[0].keys()": "attr-defined",
    "engines.samplers.run(lambda rank: rank.train_step([], 1))": "attr-defined",
    "engines.samplers.replicas[0].start(lambda rank: rank.generate({}, 'many'))": "arg-type",
    "call_hosts(engines.actors, lambda host: host.use_thread(2))": "attr-defined",
}


def test_a_misspelt_remote_method_or_a_wrong_argument_is_a_type_error(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(HEAD + "".join(f"    {line}\n" for line in [*RIGHT, *WRONG]))
    result = subprocess.run([sys.executable, "-m", "mypy", program], cwd=ROOT, capture_output=True, text=True)
    lines = program.read_text().splitlines()
    errors = re.findall(r"program\.py:(\d+): error: .*\[([a-z-]+)\]$", result.stdout, re.MULTILINE)
    assert {lines[int(number) - 1].strip(): code for number, code in errors} == WRONG, result.stdout


def test_the_driver_imports_neither_engine():
    program = "import sys, postrain.session; print(*sorted({'megatron', 'vllm'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "\n"
