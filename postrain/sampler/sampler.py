"""One rank of a sampler. All ranks of a replica get the same calls, and take equally many engine steps in each."""

import math
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from postrain.adapter.channel import Channel, Membership, ShardHeader
from postrain.adapter.spec import AdapterSpec, Probe, Shard
from postrain.compat.cpu import enable_vllm_platform
from postrain.compat.gloo import one_thread_for_lone_groups
from postrain.config import Config
from postrain.errors import PolicyDiverged
from postrain.memory.audit import Audit, audit
from postrain.memory.footprint import ADAPTER, KV_CACHE
from postrain.memory.ipc import ExpertHandles
from postrain.memory.plan import CacheLimits
from postrain.memory.sharing import share
from postrain.models.sibling_scales import factor_multipliers
from postrain.models.weights import BaseWeights
from postrain.sampler.data_parallel import DataParallelRanks
from postrain.samples import Completion, Decoding, Request
from postrain.store.frozen_adapters import factor_reader
from postrain.support.heap import keep_free_memory, return_free_memory
from postrain.support.importing import hidden_modules, lasting_imports

_UNUSED_ON_A_CPU = ("scipy", "b12x", "ml_dtypes")  # which vLLM would import for audio and for a GPU's kernels


def _settings(request: Request, decoding: Decoding) -> dict[str, Any]:
    return {
        "seed": request.seed,
        "temperature": decoding.temperature,
        "top_p": decoding.top_p,
        "max_tokens": decoding.max_tokens,
        "stop_token_ids": list(decoding.stop_ids),
        "ignore_eos": True,  # `stop_ids` are all that end a completion
        "logprobs": 0,
    }


def _parameters(settings: dict[str, Any]) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    return SamplingParams(**settings, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)


def _logprobs(ids: list[int], tables: Any) -> list[float]:
    return [table[token].logprob for token, table in zip(ids, tables, strict=True)]


class Sampler:
    """A vLLM engine's rank in this process, with the frozen base and one slot for the adapter.

    It is a plain class, which knows nothing of Ray. The driver calls it through `postrain.cluster.samplers`.

        sampler.load_adapter(version, layers, *shards)
        completions = sampler.generate_all([Request(prompt_ids, seed)], decoding)
    """

    def __init__(
        self,
        config: Config,
        model_folder: Path,
        device: str,
        rank: int,
        rendezvous: str,
        kv_cache_bytes: int,
        limits: CacheLimits | None = None,
    ) -> None:
        self.device = torch.device(device)
        self.offload = config.cluster.offload
        gpu = self.device.type == "cuda"
        if gpu:
            torch.cuda.set_device(self.device)
            # CUDA graphs without torch.compile, as vLLM runs GLM anyway: no compiler has to work at start-up.
            os.environ.update(VLLM_USE_BREAKABLE_CUDAGRAPH="1", TORCHDYNAMO_DISABLE="1")
        else:
            enable_vllm_platform()
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", RANK=str(rank), LOCAL_RANK=str(self.device.index or 0))
        can_hide = not gpu and "transformers" not in sys.modules  # which would remember having found scipy
        # vLLM chooses its platform when it is first imported.
        with lasting_imports(), hidden_modules(_UNUSED_ON_A_CPU if can_hide else ()):
            from vllm import LLM
            from vllm.distributed import get_dp_group

            from postrain.compat.vllm import (
                compute_logits_as_the_trainer,
                keep_tokens_whole_for_experts,
                lora_manager_of,
                record_routes_on_every_rank,
            )
            from postrain.sampler import quantized_linear
            from postrain.sampler.adapter_slot import AdapterSlot
            from postrain.sampler.arguments import engine_arguments
            from postrain.sampler.loader import local_experts

            if not gpu:
                from postrain.nvfp4.cpu import compile_kernels

                compile_kernels()

        base = BaseWeights(model_folder, config.model.layers)
        dist.init_process_group("nccl" if gpu else "gloo", rendezvous, world_size=config.rollout.ranks, rank=rank)
        record_routes_on_every_rank()
        keep_tokens_whole_for_experts()
        compute_logits_as_the_trainer()
        quantized_linear.register()
        with one_thread_for_lone_groups():
            self.llm = LLM(**engine_arguments(config, base, kv_cache_bytes, gpu, limits))
        self.runner = self.llm.llm_engine.model_executor.driver_worker.worker.model_runner
        self.dp_ranks = DataParallelRanks(get_dp_group())
        self._returns_routes = rank % config.rollout.tp == 0  # the others of its tensor-parallel group have the same
        experts = local_experts(self.runner.vllm_config, base.architecture)
        spec = AdapterSpec(base.architecture, config.lora)
        multipliers = factor_multipliers(base, experts, spec.layers, self.device)
        self.slot = AdapterSlot(lora_manager_of(self.runner), spec, experts, multipliers)
        if config.lora.refuse_unserved:
            self.slot.require_slots()
        self.version = -1
        self._released = False
        if not gpu:
            keep_free_memory()

    def share_weights(self, folder: Path) -> None:
        """Maps the base from files in `folder`, so that the engines on a CPU hold one copy of it."""
        share(self.runner.get_model().parameters(), folder)

    def export_experts(self, twin: ExpertHandles | None) -> ExpertHandles:
        """Offers the packed experts to a trainer rank. `twin` has those of the same rank of a replica on this node."""
        from postrain.sampler.weights import export_experts

        return export_experts(self.runner.get_model(), self.slot.spec.architecture, self.slot.experts, twin)

    def load_adapter(self, version: int, layers: range, *shards: Shard) -> None:
        """Loads the adapter of some layers from the trainer ranks' shards. Nothing can be sampled until all have."""
        self.slot.load(layers, self.slot.spec.assemble(shards, self.slot.experts, layers))
        self.version = version

    def load_stored(self, version: int, source: Path | Probe | None) -> None:
        """Loads a whole adapter without a trainer: a checkpoint's, an adapter folder's, a probe, or none at all."""
        spec = self.slot.spec
        read = factor_reader(source, spec, self.slot.experts, self.runner.model_config.dtype)
        for layers in spec.buckets():
            self.slot.load(layers, {name: read(factor) for name, factor in spec.factors_of(layers).items()})
        self.version = version

    def open_channel(self, membership: Membership) -> None:
        if hasattr(self, "channel"):
            self.channel.abort()
        self.channel: Channel = Channel(self.device, self.runner.model_config.dtype, membership)

    def receive_adapter(self, version: int, layers: range, *headers: ShardHeader) -> None:
        """Does what `load_adapter` does, with shards that the trainer broadcasts."""
        self.load_adapter(version, layers, *self.channel.exchange(headers))

    def generate_all(self, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
        """Samples the requests to their ends, from an empty cache. Every rank returns all completions, in order."""
        self.clear()
        self._add({i: (request, decoding) for i, request in enumerate(requests)})
        ended = self._checked(self.dp_ranks.merged(self._finish()))
        return [ended[i] for i in range(len(requests))]

    def generate(self, new: Mapping[int, tuple[Request, Decoding]], steps: int) -> dict[int, Completion]:
        """Adds requests by number to those under way, and decodes until some end, but for `steps` steps at most.

        Returns the completions that have ended, by their numbers. The others go on in the next call. Data-parallel
        ranks all get every request, and all return as soon as one has ended on any of them, each with its own.
        """
        self._add(new)
        for _ in range(steps):
            ended = self._step()
            if self.dp_ranks.any(bool(ended)):
                if ended and not self._has_unfinished():
                    return_free_memory()  # for a trainer on the same machine
                return self._checked(ended)
        return {}

    def pause(self) -> dict[int, Completion]:
        """Ends the requests under way at their next token, and returns what each has so far, as `generate` does.

        A request that has no token yet is dropped. The caller asks for the rest of each in a new request.
        """
        from postrain.compat.vllm import end_at_next_token

        end_at_next_token(self.llm.llm_engine)
        return self._checked(self._finish())

    def _finish(self) -> dict[int, Completion]:
        """Steps until no rank has a request under way, and returns this rank's completions."""
        ended: dict[int, Completion] = {}
        while self.dp_ranks.any(self._has_unfinished()):
            ended |= self._step()
        return_free_memory()
        return ended

    def _add(self, new: Mapping[int, tuple[Request, Decoding]]) -> None:
        """Gives the engine those of the requests that are this data-parallel rank's."""
        for number, (request, decoding) in new.items():
            if self.dp_ranks.is_mine(request):
                prompt = {"prompt_token_ids": request.prompt_ids}
                parameters = _parameters(_settings(request, decoding))
                self.llm.llm_engine.add_request(str(number), prompt, parameters, lora_request=self.slot.request)

    def _step(self) -> dict[int, Completion]:
        """Takes one engine step, and returns the completions that it ended on this rank."""
        outputs = self.llm.llm_engine.step()
        return {int(output.request_id): self._completion(output) for output in outputs if output.finished}

    def _has_unfinished(self) -> bool:
        """Says whether this rank has requests under way. The engine's own method would ask the other ranks too."""
        return self.llm.llm_engine.output_processor.has_unfinished_requests()

    def _checked(self, ended: dict[int, Completion]) -> dict[int, Completion]:
        """Raises if a logprob is not finite. That must come after a call's last collective, which would lack a rank."""
        for completion in ended.values():
            self._finite(completion.logprobs)
        return ended

    def clear(self) -> None:
        """Drops the requests under way, and the prefix cache.

        What is cached decides the batches, and so the rounding. A resumed run must sample what the first would.
        """
        if self.slot.request is None:
            raise RuntimeError("The sampler holds no adapter.")
        self._drain()
        self.llm.reset_prefix_cache()

    def _drain(self) -> None:
        """Aborts the requests under way, and steps until nothing is left of any.

        The scheduler forgets a finished request only in the next step, and on a GPU it runs one batch ahead.
        vLLM neither frees its cache nor resets its routes before then.
        """
        engine = self.llm.llm_engine
        if abandoned := list(engine.output_processor.request_states):
            engine.abort_request(abandoned, internal=True)
        core = engine.engine_core.engine_core
        while self.dp_ranks.any(bool(core.scheduler.has_requests() or core.batch_queue)):
            engine.step()

    def _completion(self, result: Any) -> Completion:
        (output,) = result.outputs
        ids = list(output.token_ids)
        routes = output.routed_experts if self._returns_routes else None
        return Completion(ids, _logprobs(ids, output.logprobs), output.finish_reason, self.version, routes)

    def score(self, texts: list[list[int]]) -> list[list[float]]:
        """Returns the logprobs of each text's tokens after the first, from its prefill, at temperature 1.

        Every data-parallel rank scores all texts, so that each rank's result can be checked.
        """
        self.clear()
        outputs = self.llm.generate(
            [{"prompt_token_ids": ids} for ids in texts],
            [_parameters({"max_tokens": 1, "prompt_logprobs": 0}) for _ in texts],
            lora_request=self.slot.request,
            use_tqdm=False,
        )
        return_free_memory()
        pairs = zip(texts, outputs, strict=True)
        return [self._finite(_logprobs(ids[1:], output.prompt_logprobs[1:])) for ids, output in pairs]

    def release(self) -> None:
        """Leaves the KV cache's memory to a trainer on the same GPU, and with offloading the weights' too."""
        if self._released:
            return
        self._released = True
        self._drain()
        self.llm.sleep(level=int(self.offload))
        if not self.offload:
            self.llm.release_kv_cache_memory()
        torch.cuda.empty_cache()

    def restore(self) -> None:
        """Takes back what `release` gave up."""
        if self._released:
            self.llm.wake_up()
        self._released = False

    def audit(self) -> Audit:
        from postrain.sampler.weights import base_weights

        state = {ADAPTER: self.slot.tensors(), KV_CACHE: self.runner.kv_caches}
        return audit(base_weights(self.runner.get_model()), state)

    def _finite(self, logprobs: list[float]) -> list[float]:
        if not all(map(math.isfinite, logprobs)):
            raise PolicyDiverged(self.version)
        return logprobs
