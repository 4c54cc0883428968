"""What users' programs, configs and scripts rely on. Names may be added here, and never removed or changed."""

import inspect
import pkgutil
from pathlib import Path

import pytest
import yaml

from postrain.__main__ import _parser
from postrain.config import Config, flattened
from postrain.hydra_config import saved_config
from postrain.signals import CTRL_C_STATUS, REQUEUE_STATUS
from tests.support.stored import STORED_RUN

ROOT = Path(__file__).parents[1]
PYTHON = {
    "postrain.config.Config": [],
    "postrain.config.changed": ["config", "values"],
    "postrain.errors.PostrainError": None,
    "postrain.evaluation.compare": ["session", "config", "against", "samples", "threshold"],
    "postrain.evaluation.config_of_run": ["path", "overrides"],
    "postrain.evaluation.evaluate": ["session", "config", "samples", "threshold"],
    "postrain.export.command.export": ["source", "destination", "form", "with_base", "measure"],
    "postrain.hydra_config.load_config": ["overrides", "config_dir"],
    "postrain.models.quantize.quantize_model": ["source", "destination", "scope"],
    "postrain.objectives.group_relative": ["rewards"],
    "postrain.objectives.policy_loss": ["logprobs", "old_logprobs", "advantages", "lengths"],
    "postrain.report.page.write_report": ["folder"],
    "postrain.rewards.exact_match": ["completions", "answer"],
    "postrain.rewards.math": ["completions", "answer"],
    "postrain.rewards.regex": ["completions", "answer", "pattern"],
    "postrain.run.train": ["config"],
    "postrain.session.Session": ["group"],
    "postrain.session.Session.train": ["self", "config"],
    "postrain.signals.Interrupted": None,
}
COMMANDS = """
quantize SOURCE DEST --scope all
plan +experiment=smoke --json --config-dir FOLDER
doctor +experiment=smoke -cd FOLDER
evaluate RUN --samples 4 --threshold 0.5 --base --json --config-dir FOLDER
export RUN DEST --for peft --with-base
export RUN DEST --for vllm
export RUN DEST --merge bf16 --no-measure
export RUN DEST --merge nvfp4
report RUN
report RUN --steps 1 2
evaluate RUN --against base
"""
EXPERIMENTS = "smoke quickstart second_largest calculator qwen3_30b_nvfp4 glm_nvfp4 glm_nvfp4_2node"
EXPERIMENTS += " glm_nvfp4_h200 glm_nvfp4_h100 tools agent distill word_problems"


@pytest.mark.parametrize("name", PYTHON)
def test_a_python_name_keeps_its_arguments(name):
    target = pkgutil.resolve_name(name)
    arguments = PYTHON[name]
    assert f"`{name}" in (ROOT / "docs/python.md").read_text()
    if arguments is None:
        assert issubclass(target, BaseException)
    else:
        assert list(inspect.signature(target).parameters)[: len(arguments)] == arguments
        inspect.signature(target).bind(*arguments)


def test_the_config_keys_and_their_defaults_stay():
    assert yaml.safe_load((ROOT / "tests/public_keys.yaml").read_text()).items() <= flattened(Config()).items()


def test_a_new_key_is_pinned_too():
    assert flattened(Config()).keys() <= yaml.safe_load((ROOT / "tests/public_keys.yaml").read_text()).keys()


def test_a_stored_config_still_loads():
    assert saved_config(STORED_RUN / "config.yaml").lora.rank == 1


@pytest.mark.parametrize("line", COMMANDS.strip().splitlines())
def test_a_command_keeps_its_options(line):
    assert _parser().parse_args(line.split()).command.__name__ == line.split()[0]


def test_the_experiments_and_exit_statuses_stay():
    assert set(EXPERIMENTS.split()) <= {path.stem for path in ROOT.glob("configs/experiment/*.yaml")}
    assert (REQUEUE_STATUS, CTRL_C_STATUS) == (75, 130)
