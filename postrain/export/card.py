"""The model card of an export."""

import html
import shlex
from collections.abc import Mapping
from typing import Any

import yaml

from postrain.adapter.spec import AdapterSpec
from postrain.config import Config, listed
from postrain.models.folders import is_folder

_KINDS = {
    "vllm": "A LoRA adapter for vLLM",
    "peft": "A LoRA adapter for PEFT",
    "bf16": "A bfloat16 model with a LoRA adapter merged in",
    "nvfp4": "An NVFP4 model (4-bit weights, 16-bit activations) with a LoRA adapter merged in",
}


def _code(text: object) -> str:
    return (
        f"<code>{html.escape(' '.join(str(text).split())).translate({ord(c): f'&#{ord(c)};' for c in '|*`[]'})}</code>"
    )


def verdict(figures: Mapping[str, float]) -> list[str]:
    """Returns sentences that say how much of the adapter a merge kept, from the figures of merge.json."""
    lines = []
    if "weights_survived" in figures:
        lines.append(
            f"{figures['weights_survived']:.0%} of the adapter's change to the weights survived rounding, "
            f"with an error of {figures['weights_error']:.0%} of that change."
        )
    if "logprobs_survived" in figures:
        lines.append(
            f"On {figures['logprob_tokens']} tokens of the run's last samples, "
            f"{figures['logprobs_survived']:.0%} of its effect on logprobs survived. "
            f"The adapter moves them by {figures['logprob_effect']:.3g} on average, and "
            f"this model differs from the trained one by {figures['logprob_error']:.3g}."
        )
    return lines


def _usage(form: str, spec: AdapterSpec, base: str) -> str:
    if form == "vllm":
        layout = " --enable-moe-shared-loras" * spec.shared_outer
        layout += " --enable-mixed-moe-lora-format" * spec.architecture.naming.vllm_expects_stacked_adapters
        options = f"--enable-lora --max-lora-rank {spec.served_rank}{layout} --lora-modules policy=."
        return f"vllm serve {shlex.quote(base)} {options}"
    if form == "peft":
        auto_class = "AutoModelForImageTextToText" if spec.architecture.naming.wrapper else "AutoModelForCausalLM"
        return f'model = PeftModel.from_pretrained({auto_class}.from_pretrained({base!r}), ".")'
    return "vllm serve ." + " --trust-remote-code" * spec.architecture.naming.vllm_needs_code


def model_card(
    form: str, config: Config, spec: AdapterSpec, base: str, metrics: Mapping[str, Any], notes: list[str]
) -> str:
    """Returns the text of an export's README.md: how it was trained, the `notes`, and how to load it."""
    head: dict[str, Any] = {
        "tags": ["postrain", "sft" if config.is_sft else "reinforcement-learning"],
        "library_name": "peft" if form in ("vllm", "peft") else "transformers",
    }
    if not is_folder(config.model.path) and "/" in config.model.path:
        head["base_model"] = config.model.path
    facts = {
        "Base model": config.model.path + ", with its experts quantized to NVFP4" * config.model.quantize,
        "Objective": config.algo.loss,
        "Steps": metrics["step"],
        "Data": ", ".join(listed(config.data.train)),
        "Reward": ", ".join(listed(config.reward.fn) + listed(config.env.cls)) if config.has_reward else None,
        "Teacher": config.teacher.adapter or config.teacher.model or config.teacher.url,
        "LoRA": f"rank {spec.rank}, alpha {spec.alpha:g}, on {', '.join(spec.targets)}",
        **{key: f"{metrics[key]:.3f}" for key in ("reward/mean", "eval/reward", "eval/loss") if key in metrics},
    }
    rows = (f"| {name} | {_code(value)} |" for name, value in facts.items() if value is not None)
    table = "\n".join(["| | |", "|---|---|", *rows])
    parts = [
        f"---\n{yaml.safe_dump(head)}---",
        f"# {_KINDS[form]}",
        "Trained with postrain. The base model's licence applies.",
        table,
    ]
    return "\n\n".join([*parts, *notes, "In this folder:", f"    {_usage(form, spec, base)}"]) + "\n"
