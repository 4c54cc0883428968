"""What tests do inside a sampler rank. See `on_samplers`."""

import importlib
import os
from dataclasses import replace
from unittest.mock import Mock, patch

import torch

from postrain.adapter.spec import Shard
from postrain.compat.cpu import enable_vllm_platform
from postrain.errors import PolicyDiverged, PostrainError
from postrain.sampler.sampler import Sampler
from tests.support.ranks import KV_CACHE_BYTES

if "POSTRAIN_TEST_DEVICE" not in os.environ:  # imported once, before the forks
    enable_vllm_platform()
    for module in (
        "vllm.entrypoints.llm",
        "vllm.entrypoints.common.cli_args",
        "vllm.models.deepseek_v4",
        "vllm.model_executor.models.granitemoe",
        "vllm.model_executor.models.qwen3_moe",
        "postrain.compat.cpu.vllm.worker",
        "vllm.v1.worker.cpu.standalone_model_runner",
    ):
        importlib.import_module(module)


def build(*args):
    return Sampler(*args, kv_cache_bytes=KV_CACHE_BYTES)


def load(sampler, version, adapter):
    spec = sampler.slot.spec
    for layers in (range(1), spec.layers[1:]):
        bucket = {name: value for name, value in adapter.items() if (".layers.0." in name) == (0 in layers)}
        sampler.load_adapter(version, layers, Shard(bucket))


def sample(sampler, rounds):
    """For each (adapter, requests, decoding): the completions, or the error."""
    results = []
    for version, (adapter, requests, decoding) in enumerate(rounds):
        try:
            load(sampler, version, adapter)
            results.append(sampler.generate_all(requests, decoding))
        except PostrainError as error:
            results.append(str(error))
    return results


def sample_and_audit(sampler, adapter, requests, decoding):
    (completions,) = sample(sampler, [(adapter, requests, decoding)])
    return completions, sampler.score([requests[0].prompt_ids])[0], sampler.audit()


# PyTorch's own sigmoid rounds the last values of a tensor otherwise, unless their number is a multiple of 32.
# A real model's number of experts is one, but not a tiny model's.
@patch.object(torch.Tensor, "sigmoid", lambda x: torch.sigmoid(x.double()).to(x.dtype))
def sample_with_and_without_replay(sampler, adapters, requests, scratch):
    """Samples in both ways, while the weights move and the adapter is exchanged under a graph."""

    def run():
        load(sampler, 0, adapters[0])
        sampler.clear()
        ended = sampler.generate(requests, steps=5)
        sampler.share_weights(scratch)
        while len(ended) < len(requests):
            ended |= sampler.generate({}, steps=100)
        request, decoding = requests[0]
        alone = [replace(request, prompt_ids=request.prompt_ids[:1])]  # whose prefill has a decoding step's shape
        rounds = sample(sampler, [(adapter, alone, decoding) for adapter in adapters])
        return [ended[number] for number in requests] + [completion for (completion,) in rounds]

    model = sampler.runner.get_model()
    found = {"with": run(), "replays": model.forward.replays, "obstacle": model.forward.obstacle}
    del model.forward
    return found | {"without": run()}


def tokens_computed_by_turn(sampler, adapter, request, decoding, reply):
    """Returns how many tokens the model computes for each of three turns, which each extend the one before."""
    load(sampler, 0, adapter)
    sampler.clear()
    counts = []
    embedding = sampler.runner.get_model().model.embed_tokens
    embedding.register_forward_hook(lambda _module, inputs, _out: counts.append(counts.pop() + len(inputs[0])))
    for number in range(3):
        counts.append(0)
        (completion,) = sampler.generate({number: (request, decoding)}, decoding.max_tokens + 1).values()
        request = replace(request, prompt_ids=request.prompt_ids + completion.ids + reply)
    return counts


def pause_after(sampler, steps, requests, decoding):
    """Returns what this rank's requests have when they are paused. None of them may end before."""
    sampler.clear()
    assert not sampler.generate({number: (request, decoding) for number, request in enumerate(requests)}, steps)
    return sampler.pause()


def sample_unevenly(sampler, adapter, batches, decoding):
    """Makes every call that steps the engine, with work that differs between the data-parallel ranks."""
    engine = sampler.llm.llm_engine
    engine.step = Mock(wraps=engine.step)
    load(sampler, 0, adapter)
    found = {"batches": {name: sampler.generate_all(requests, decoding) for name, requests in batches.items()}}
    requests = batches["three groups"]
    found["score"] = sampler.score([requests[0].prompt_ids])[0]
    numbered = {number: (request, decoding) for number, request in enumerate(requests)}

    sampler.clear()
    found["calls"] = [sampler.generate(numbered, steps=100)]
    while sampler.dp_ranks.any(bool(engine.get_num_unfinished_requests())):
        found["calls"].append(sampler.generate({}, steps=100))

    endless = replace(decoding, stop_ids=())
    found["paused"] = {steps: pause_after(sampler, steps, requests, endless) for steps in (1, 5)}
    found["unpaused"] = sampler.generate_all(requests, endless)

    load(sampler, 1, {name: 1e30 * factor for name, factor in adapter.items()})
    found["diverged"] = False
    try:
        sampler.generate({0: (requests[2], replace(decoding, max_tokens=1))}, steps=100)
    except PolicyDiverged:
        found["diverged"] = True
    sampler.clear()

    before = [cache.clone() for cache in sampler.runner.kv_caches]
    load(sampler, 0, adapter)
    engine.step()
    pairs = zip(before, sampler.runner.kv_caches, strict=True)
    found["cache_kept"] = [torch.allclose(old, new, 0, 0, equal_nan=True) for old, new in pairs]

    sampler.generate({0: (requests[0], replace(decoding, stop_ids=()))}, steps=2)
    sampler.release()
    sampler.restore()
    return found | {"afterwards": sampler.generate_all(requests, decoding), "steps": engine.step.call_count}


def sample_around_a_release(sampler, first, second, requests, decoding):
    """Samples with one adapter, releases the GPU, and samples with the same adapter and then with another."""
    (before,) = sample(sampler, [(first, requests, decoding)])
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info()
    sampler.release()
    freed = torch.cuda.mem_get_info()[0] - free
    sampler.restore()
    after = sampler.generate_all(requests, decoding)
    load(sampler, 1, second)
    paused = pause_after(sampler, 6, requests, decoding)
    swapped = sampler.generate_all(requests, decoding)
    completions = {"before": before, "after": after, "paused": paused, "swapped": swapped}
    return completions | {"freed": freed, "audit": sampler.audit()}


def serve_folder(sampler, folder, requests):
    """As stock vLLM does, from the path."""
    from vllm.lora.request import LoRARequest

    from postrain.samples import Decoding

    sampler.slot.request = LoRARequest("stored", 1, str(folder))
    return sampler.generate_all(requests, Decoding(0.7, 1.0, 8, ()))


def lose_one_expert(sampler, adapter):
    name, module = next(item for item in sampler.slot.manager.modules.items() if item[0].endswith(".experts"))
    set_lora = module.set_lora

    def faulty(*args):
        set_lora(*args)
        module.w2_lora_a_stacked[0][0, -1] = 0

    module.set_lora = faulty
    load(sampler, 0, adapter)
    return name


def audit_with_a_decoded_copy(sampler):
    from postrain.nvfp4.codec import Packed
    from postrain.nvfp4.ops import dequantize
    from postrain.sampler.weights import base_weights

    weights = base_weights(sampler.runner.get_model()).values()
    sampler.kept = [dequantize(weight, torch.bfloat16) for weight in weights if isinstance(weight, Packed)]
    return sampler.audit()


def gpu_engine_config(config, folder):
    """What vLLM's config classes make of the GPU's arguments. The platform stays the CPU's, but admits sleep mode."""
    from vllm import EngineArgs
    from vllm.platforms import current_platform

    from postrain.models.weights import BaseWeights
    from postrain.sampler.arguments import engine_arguments

    type(current_platform).is_sleep_mode_available = lambda _: True
    type(current_platform).check_and_update_config = lambda *_: None
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", RANK="0")
    made = EngineArgs(**engine_arguments(config, BaseWeights(folder), 1 << 34, gpu=True)).create_engine_config()
    return {
        "method": made.quant_config.quant_method,
        "cache": (made.cache_config.cache_dtype, made.quant_config.kv_cache_quant_algo),
        "ranks": (made.parallel_config.world_size, made.parallel_config.enable_expert_parallel),
        "all_to_all": made.parallel_config.all2all_backend,
        "shared_outer": made.lora_config.enable_moe_shared_loras,
        "routes": made.aux_output_config.enabled,
        "sleeps": made.model_config.enable_sleep_mode,
    }


def _text_positions(positions, _prefill_positions, _delta, slots, bounds, _prefill_lengths, computed):
    """Stands in for a C++ operation that vLLM's wheel lacks. Text has one position on all of M-RoPE's axes."""
    for slot, start, stop in zip(slots, bounds, bounds[1:], strict=False):
        positions[:, start:stop] = computed[slot] + torch.arange(stop - start)


def stock_logprobs(exports, texts):
    """With vLLM's own loader and settings, for (model folder, adapter folder or None, further arguments)."""
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    model, adapter, arguments = exports
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    torch.ops._C.prepare_mrope_positions_cpu = _text_positions
    small = {"max_model_len": 128, "kv_cache_memory_bytes": 1 << 24, "enforce_eager": True}
    with patch("postrain.compat.cpu.vllm.linear.compute_logits_as_the_trainer"):
        llm = LLM(str(model), dtype="float32", enable_lora=bool(adapter), **small, **arguments)
    outputs = llm.generate(
        [{"prompt_token_ids": ids} for ids in texts],
        SamplingParams(max_tokens=1, prompt_logprobs=0),
        lora_request=adapter and LoRARequest("policy", 1, str(adapter)),
        use_tqdm=False,
    )
    return [
        [table[token].logprob for token, table in zip(ids[1:], out.prompt_logprobs[1:], strict=True)]
        for ids, out in zip(texts, outputs, strict=True)
    ]
