"""The commands beside training. Each imports what it needs, so that `--help` is instant."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

from postrain import signals
from postrain.errors import PostrainError
from postrain.monitor.console import reported, say
from postrain.support.heap import keep_free_memory
from postrain.support.importing import hidden_modules, lasting_imports
from postrain.support.shutdown import run_and_leave


def quantize(arguments: argparse.Namespace) -> None:
    """Turn a 16-bit mixture-of-experts model into a ModelOpt NVFP4 checkpoint."""
    from postrain.models.folders import locate, verify_weights
    from postrain.models.quantize import quantize_model
    from postrain.models.writing import require_empty

    destination = arguments.destination.expanduser().resolve()
    require_empty(destination)  # before the download
    verify_weights(source := locate(arguments.source))
    quantize_model(source, destination, arguments.scope)
    say(f"Wrote {destination}")


def plan(arguments: argparse.Namespace) -> None:
    """Say whether a run fits, estimate a step's time and propose a layout, from the model's config alone."""
    from postrain.hydra_config import load_config

    config = load_config(arguments.overrides, arguments.config_dir)
    from postrain.memory.hardware import described
    from postrain.memory.summary import Summary
    from postrain.orchestrator.model_info import ModelInfo

    model = ModelInfo(config)
    hardware = described(config)
    notice = model.fall_back_to_tp(hardware)
    plan, verdict = model.plan(hardware)
    summary = Summary(model.footprint(hardware), plan, f"{notice}\n{verdict}" if notice else verdict)
    say(json.dumps(summary.as_json(), indent=2) if arguments.json else summary.as_text())


def doctor(arguments: argparse.Namespace) -> None:
    """Load both engines and run every check that a run starts with, on a small model unless you name one."""
    from postrain.doctor.command import examine
    from postrain.doctor.settings import with_a_model
    from postrain.hydra_config import load_config

    examine(load_config(with_a_model(arguments.overrides), arguments.config_dir), arguments.overrides)


def evaluate(arguments: argparse.Namespace) -> None:
    """Give the mean reward and pass@k of a run, a checkpoint or a base model, with confidence intervals."""
    from postrain import evaluation
    from postrain.config import changed
    from postrain.hydra_config import load_config
    from postrain.session import Session

    first, *others = arguments.overrides
    if "=" in first and not Path(first).expanduser().is_dir():
        config = load_config(arguments.overrides, arguments.config_dir)
    else:
        with redirect_stdout(sys.stderr):
            config = evaluation.config_of_run(Path(first), others)
    if arguments.base:
        config = changed(config, {"lora.init_from": None})
    with Session() as session, redirect_stdout(sys.stderr):
        if arguments.against is None:
            result = evaluation.evaluate(session, config, arguments.samples, arguments.threshold)
        else:
            against = None if arguments.against == "base" else Path(arguments.against)
            result = evaluation.compare(session, config, against, arguments.samples, arguments.threshold)
    say(json.dumps(result, indent=2) if arguments.json else evaluation.as_text(result))


def export(arguments: argparse.Namespace) -> None:
    """Write a run's adapter for vLLM or PEFT, or its base with the adapter merged in."""
    if arguments.merge and arguments.with_base:
        raise PostrainError("--with-base is for an adapter. A merged model needs no base.")
    destination = arguments.destination.expanduser().resolve()
    form = arguments.merge or arguments.consumer or "vllm"
    keep_free_memory()  # a merge makes the same temporaries thousands of times
    with hidden_modules(["scipy"]):  # which numba would import, for nothing that the kernel uses
        with lasting_imports():
            from postrain.export import command

        notes = command.export(arguments.source, destination, form, arguments.with_base, not arguments.no_measure)
    say("\n".join([f"Wrote {destination}. Its README.md says how to load it.", *notes]))


def report(arguments: argparse.Namespace) -> None:
    """Write report.html into the folder of a run or a sweep."""
    from postrain.report.page import write_report

    say(f"Wrote {write_report(arguments.folder.expanduser().resolve(), arguments.steps)}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m postrain", description="To train, use python -m postrain.run.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    parsers = {}
    for command in (quantize, plan, doctor, evaluate, export, report):
        parsers[command] = commands.add_parser(command.__name__, help=command.__doc__, description=command.__doc__)
        parsers[command].set_defaults(command=command)
    parsers[quantize].add_argument("source", help="a folder or hub name")
    parsers[quantize].add_argument("destination", type=Path, help="a new or empty folder")
    scope = "the routed experts (default), or attention and all MLPs too"
    parsers[quantize].add_argument("--scope", choices=("experts", "all"), default="experts", help=scope)
    for command in (plan, doctor):
        parsers[command].add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for postrain.run")
    what = "a run's folder or a checkpoint, or +experiment=NAME for a base model; then any settings to change"
    parsers[evaluate].add_argument("overrides", nargs="+", metavar="WHAT", help=what)
    parsers[evaluate].add_argument("--samples", type=int, help="for each prompt; rollout.group_size by default")
    parsers[evaluate].add_argument("--threshold", type=float, default=1.0, help="the reward that passes (default 1)")
    parsers[evaluate].add_argument("--base", action="store_true", help="without the adapter")
    against = "compare with `base`, or with another run, checkpoint or adapter, on the same prompts"
    parsers[evaluate].add_argument("--against", metavar="OTHER", help=against)
    parsers[export].add_argument("source", type=Path, help="a run's folder, for its newest checkpoint, or a checkpoint")
    parsers[export].add_argument("destination", type=Path, help="a new or empty folder")
    form = parsers[export].add_mutually_exclusive_group()
    form.add_argument("--for", dest="consumer", choices=("vllm", "peft"), help="an adapter; for vLLM by default")
    form.add_argument("--merge", choices=("bf16", "nvfp4"), help="a whole model")
    parsers[export].add_argument("--with-base", action="store_true", help="also write the base that the adapter fits")
    parsers[export].add_argument("--no-measure", action="store_true", help="do not run a merged model to check it")
    for command in (plan, doctor, evaluate):
        parsers[command].add_argument("--config-dir", "-cd", help="a folder with experiment/NAME.yaml of your own")
    for command in (plan, evaluate):
        parsers[command].add_argument("--json", action="store_true", help="print the result as JSON")
    parsers[report].add_argument("folder", type=Path, help="run.dir of a run or a sweep")
    steps = "show all samples of these steps, instead of some from all over the run"
    parsers[report].add_argument("--steps", type=int, nargs="+", default=(), metavar="STEP", help=steps)
    return parser


def main() -> None:
    """Runs the command that the first argument names. Each command's docstring is its line in `--help`."""
    parser = _parser()
    arguments, rest = parser.parse_known_args()
    if rest and (not hasattr(arguments, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # overrides that follow an option
        arguments.overrides += rest
    with reported(), signals.caught(defer=False):
        arguments.command(arguments)


if __name__ == "__main__":
    run_and_leave(main)
