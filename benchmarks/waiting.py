"""What slow tools and a slow or absent judge add to a step of 256 episodes, on the tiny model and the real engines."""

import contextlib
import io
import itertools
import json
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean

from benchmarks.harness import NO_CHECKS
from benchmarks.judge_server import JudgeServer, by_length, too_many_requests
from postrain.compat.patching import patched
from postrain.hydra_config import load_config
from postrain.models import folders
from postrain.session import Session
from postrain.store.run_folder import RunFolder
from postrain.tasks.chat.parsers import ParsedTurn, TurnParser

_TOOLS = Path(__file__).absolute().with_name("slow_tools.py")
_SETTINGS = (
    "+experiment=smoke",
    "run.steps=4",
    "eval.size=0",
    "guard.window=100",
    "data.system_prompt=wait",
    "model.layers=2",
    "rollout.prompts_per_step=32",
    "rollout.max_prompt_tokens=16",
    "rollout.max_tokens=48",
    "trainer.micro_batch_tokens=2048",
    *NO_CHECKS,
)
_OUTAGE_S = 60
_CALL = {"id": "a", "type": "function", "function": {"name": "wait", "arguments": {}}}

Train = Callable[..., RunFolder]


@contextlib.contextmanager
def _training() -> Iterator[Train]:
    """Yields a function that trains with more settings. A third of the tokens end a turn, so turns are short."""
    with tempfile.TemporaryDirectory() as scratch, Session() as session:
        model = shutil.copytree(folders.locate("tiny-glm"), Path(scratch, "model"))
        (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(170, 261))}))
        (rows := Path(scratch, "rows.csv")).write_text("prompt\n" + "".join(f"{number}=\n" for number in range(200)))
        numbers = itertools.count()

        def train(*overrides: str) -> RunFolder:
            run = f"{scratch}/{next(numbers)}"
            with contextlib.redirect_stdout(io.StringIO()):
                paths = f"model.path={model}", f"data.train={rows}", f"run.dir={run}"
                session.train(load_config([*_SETTINGS, *paths, *overrides]))
            return RunFolder(run)

        yield train


def _report(name: str, train_with_wait: Callable[[int], RunFolder]) -> None:
    runs = [train_with_wait(seconds).read_metrics()[1:] for seconds in (0, 1)]
    quick, slow = (fmean(line["time/wait"] for line in lines) for lines in runs)
    step_without, step_with = (fmean(line["time/step"] for line in lines) for lines in runs)
    assert all(line["reward/failed"] == 0 and line.get("tools/calls", 1) in (0, 1) for line in runs[1])
    print(
        f"{name}: sampling and scoring take {quick:.1f} s without the wait, and {slow - quick:.1f} s more with it. "
        f"The step takes {step_with - step_without:.1f} s more",
        flush=True,
    )


def _call_in_first_turn(
    _parser: TurnParser, _turn: object, _context: object, _tools: object, number: int
) -> ParsedTurn:
    """A random model writes no calls, so its first turn counts as one."""
    return ParsedTurn({"role": "assistant", "content": "1"} | ({} if number else {"tool_calls": [_CALL]}))


def _tools(train: Train) -> None:
    def waiting(setting: str) -> Callable[[int], RunFolder]:
        def run(seconds: int) -> RunFolder:
            os.environ["WAIT_S"] = str(seconds)
            return train(setting)

        return run

    with patched(TurnParser, "read", _call_in_first_turn):
        _report("A native tool", waiting(f"env.tools={_TOOLS}:wait"))
    _report("An agent's tool", waiting(f"env.agent={_TOOLS}:agent"))


def _judge(train: Train) -> None:
    with JudgeServer(by_length) as server:
        settings = ("reward.fn=judge", f"judge.url={server.url}", "judge.model=any", "judge.rubric=Any.")

        def waiting(seconds: int) -> RunFolder:
            server.delay_s = seconds
            return train(*settings)

        _report("A judge", waiting)
        undisturbed = waiting(0)
        requests = itertools.count()

        def go_away() -> None:
            with contextlib.ExitStack() as later:
                later.callback(server.__enter__)
                server.__exit__()
                time.sleep(_OUTAGE_S)

        def unreliably(sample: dict) -> object:
            if (number := next(requests)) == 500:  # in the second step
                threading.Thread(target=go_away).start()
            return too_many_requests() if number % 3 == 1 else by_length(sample)

        server.reply = unreliably
        disturbed = train(*settings)
    lines = disturbed.read_metrics()
    steps = range(1, len(lines) + 1)
    pairs = [
        pair
        for step in steps
        for pair in zip(disturbed.read_samples(step), undisturbed.read_samples(step), strict=True)
    ]
    first, second = ((run.adapter / "adapter_model.safetensors").read_bytes() for run in (disturbed, undisturbed))
    print(
        f"A judge that refuses a third of the requests, and goes away for {_OUTAGE_S} s: {len(lines)} steps, of which "
        f"the longest took {max(line['time/step'] for line in lines):.0f} s; {sum(a == b for a, b in pairs)} of "
        f"{len(pairs)} samples and rewards as without; the adapter is {'the same' if first == second else 'ANOTHER'}"
    )


def main() -> None:
    with _training() as train:
        _tools(train)
        _judge(train)
