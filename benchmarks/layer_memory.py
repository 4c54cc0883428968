"""Peak memory of one full-width GLM-5.2 layer with 32 local experts, forward and backward on a CPU, against the plan.

python -m benchmarks.layer_memory [--tokens 1024]
"""

import argparse
import json
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from postrain.config import Config
from postrain.memory.footprint import RUNTIME
from postrain.memory.hardware import GB, this_machine
from postrain.memory.plan import make_plan
from postrain.models import read_architecture
from postrain.models.expected_formats import expected_formats
from postrain.models.tiny import TINY_GLM
from postrain.nvfp4.codec import BLOCK, Packed, Weight
from postrain.nvfp4.modelopt import write_weights
from postrain.samples import Completion, Sample

# What one of eight expert-parallel ranks holds of a layer, here with attention unsplit and a small vocabulary.
LAYER = TINY_GLM | {
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
    "hidden_size": 6144,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 32,
    "num_experts_per_tok": 8,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_head_dim": 128,
    "index_topk": 2048,
}


def random_weights(folder: Path) -> Iterator[tuple[str, Weight]]:
    for name, shape in read_architecture(folder).tensors().items():
        if ".experts." in name:
            codes = torch.randint(256, (shape[0], shape[1] // 2), dtype=torch.uint8)
            scales = torch.ones(shape[0], shape[1] // BLOCK).to(torch.float8_e4m3fn)
            yield name, Packed(codes, scales, torch.tensor(0.004))
        else:
            yield name, (torch.randn(shape) * shape[1] ** -0.5 if len(shape) > 1 else torch.ones(shape)).bfloat16()


def resident(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def measure(config: Config, folder: Path, tokens: int) -> int:
    """The growth of a fresh process, from before loading to the peak of a step."""
    from postrain.nvfp4.ops import linear
    from postrain.trainer.trainer import Trainer

    codes = torch.zeros(4, 8, dtype=torch.uint8)
    scales = torch.ones(4, 1).to(torch.float8_e4m3fn)
    linear(torch.ones(1, BLOCK), Packed(codes, scales, torch.tensor(1.0)))  # the kernels' compiler is runtime, too
    before = resident("VmRSS")
    trainer = Trainer(config, folder, "cpu", 0, f"file://{folder}/store")
    Path("/proc/self/clear_refs").write_text("5")  # the peak so far counts the mapped files, which are page cache
    ids = torch.randint(256, (tokens,)).tolist()
    sample = Sample(ids[:1], Completion(ids[1:], [-5.5] * (tokens - 1), "length", 0), -1.0)
    metrics = trainer.train_step([[sample]], step=1)
    assert metrics["grad_norm"] > 0
    return resident("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1024)
    tokens = parser.parse_args().tokens
    config = Config()
    config.lora.targets = ["attention", "experts", "shared_experts"]
    config.rollout.max_prompt_tokens = 1
    config.rollout.max_tokens = tokens - 1
    config.trainer.micro_batch_tokens = tokens
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch, multiprocessing.get_context("spawn").Pool(1) as pool:
        folder = Path(scratch)
        (folder / "config.json").write_text(json.dumps(LAYER))
        write_weights(folder, random_weights(folder))
        measured = pool.apply(measure, (config, folder, tokens))
        formats = expected_formats(folder, read_architecture(folder), base=None, quantize=True)
        plan = make_plan(config, read_architecture(folder), formats, this_machine(None, 1))
    planned = plan.trainer["train"].total() - plan.trainer["train"][RUNTIME]
    print(f"Measured {measured / GB:.2f} GB, planned {planned / GB:.2f} GB ({measured / planned - 1:+.1%})")


if __name__ == "__main__":
    main()
