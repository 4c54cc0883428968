"""One rank of the trainer. Every rank gets the same calls in the same order, but for `write_adapter`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from postrain.adapter.channel import Channel, Membership, ShardHeader
from postrain.adapter.peft import AdapterFile, save_adapter
from postrain.adapter.spec import AdapterSpec, Probe, Shard
from postrain.algo.loss import estimate_kl, is_finite_update
from postrain.algo.recipe import Recipe
from postrain.config import Config, changed
from postrain.errors import PostrainError
from postrain.memory.audit import Audit, audit
from postrain.memory.footprint import ADAPTER, FROZEN_ADAPTERS, GRADIENTS, OPTIMIZER
from postrain.memory.ipc import ExpertHandles
from postrain.memory.sharing import share
from postrain.models.weights import BaseWeights
from postrain.nvfp4.buffers import free_decode_buffers
from postrain.samples import Divergence, Sample
from postrain.store.checkpoints import SaveRequest, is_checkpoint
from postrain.store.frozen_adapters import REFERENCE, FrozenAdapter, factor_reader
from postrain.support.heap import keep_free_memory, return_free_memory
from postrain.tasks.own_objective.loss import OwnLoss
from postrain.trainer import checkpoint, mapped_experts
from postrain.trainer.loading import load_model
from postrain.trainer.model import base_tensors, base_weights
from postrain.trainer.offload import Offload
from postrain.trainer.optimizer import Optimizer
from postrain.trainer.policy import Policy
from postrain.trainer.saver import Saver
from postrain.trainer.update import Minibatch


class Trainer:
    """This process's part of the Megatron-Core model: the frozen base, the LoRA adapter and its optimizer.

    It is a plain class, which knows nothing of Ray. The driver calls it through `postrain.cluster.trainers`.
    Every rank is given the whole batch, and picks its own share.

        metrics = trainer.train_step(groups_of_samples, step)
        shard = trainer.adapter_shard(layers)  # for the samplers

    With `shares_experts` it allocates no packed experts, and can compute only after `map_experts`.
    """

    def __init__(
        self, config: Config, model_folder: Path, device: str, rank: int, rendezvous: str, shares_experts: bool = False
    ) -> None:
        self.model_folder = model_folder
        self.dtype = getattr(torch, config.model.dtype)
        loaded = load_model(config, model_folder, torch.device(device), rank, rendezvous, shares_experts)
        self.model = loaded.model
        self.lora = loaded.lora
        self.routes = loaded.routes
        self.ranks = self.lora.ranks
        torch.cuda.empty_cache()  # or the optimizer would lie in what the loading took, and keep all of that
        self.optimizer = Optimizer(self.lora)
        self.reset(config)
        self.offload = Offload(self.model, self.ranks.device)
        self.saver = Saver(config.cluster.timeout_s)
        if self.ranks.device.type == "cpu":
            keep_free_memory()  # for the next micro-batch's activations

    def share_weights(self, folder: Path) -> None:
        """Maps the base from files in `folder`, so that the engines on a CPU hold one copy of it."""
        share(base_tensors(self.model), folder)

    def map_experts(self, handles: ExpertHandles) -> None:
        """Maps the packed experts of the sampler rank on this device, and raises unless they are the checkpoint's."""
        mapped_experts.map_experts(self.model, BaseWeights(self.model_folder, self.config.model.layers), handles)
        torch.cuda.empty_cache()  # of what the comparison took

    def unmap_experts(self) -> None:
        """Lets go of those, so that a new sampler has room for its own."""
        mapped_experts.unmap_experts(self.model)

    def reset(self, config: Config, own_loss: OwnLoss | None = None) -> None:
        """Starts afresh, on the base that is loaded. `own_loss` is the function that `algo.loss` names, if any."""
        self.config = config
        self.own_loss = own_loss
        self.lora.frozen.clear()
        self.lora.fill(lambda factor, experts: factor.initial_value(experts, config.run.seed))
        self.optimizer.reset()

    @property
    def policy(self) -> Policy:
        return Policy(self.model, self.lora, self.config, self.own_loss)

    def load_frozen(self, role: str, adapter: FrozenAdapter) -> None:
        """Loads the reference's adapter or the teacher's, after `reset`."""
        spec = AdapterSpec(self.lora.spec.architecture, adapter.lora)
        self.lora.freeze(role, spec, factor_reader(adapter.source, spec, self.ranks.experts, torch.float32))

    def train_step(self, groups: Sequence[Sequence[Sample]], step: int) -> dict[str, float]:
        """Makes the step's updates, and returns their mean metrics. It stops before one that is not finite."""
        algo = self.config.algo
        recipe = Recipe.at(self.config, step)
        minibatches = [
            Minibatch(self.policy, [s for group in groups[i :: algo.minibatches] for s in group], recipe, first=i == 0)
            for i in range(min(algo.minibatches, len(groups)))
        ]
        results = []
        for minibatch in minibatches * algo.epochs:
            results.append(metrics := self._gradients(minibatch))
            if not is_finite_update(metrics):
                break
            self.optimizer.step(metrics["grad_norm"], self.config.optim, recipe)
        return {name: fmean(each[name] for each in results) for name in results[0]} | {"updates": self.optimizer.steps}

    def compute_gradients(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Computes the gradients of one update on all of `samples`, applies nothing, and returns the metrics."""
        return self._gradients(Minibatch(self.policy, samples, Recipe.at(self.config, 1), first=True))

    def _gradients(self, minibatch: Minibatch) -> dict[str, float]:
        self.optimizer.zero_gradients()
        replays = self.config.algo.routing_replay and not self.config.is_sft
        metrics = minibatch.backward() | self.routes.take_metrics(replays)
        return metrics | {"grad_norm": self.optimizer.reduce_gradients()}

    def score(self, samples: Sequence[Sample], probe: Probe | None = None) -> list[list[float]]:
        """Returns the logprobs of each sample's completion at temperature 1."""
        plain = changed(self.config, {"rollout.temperature": 1.0, "rollout.top_p": 1.0})
        with self.lora.probing(probe):
            return Policy(self.model, self.lora, plain).score(samples)

    def kl_to_reference(self, samples: Sequence[Sample]) -> list[Divergence]:
        """Compares the policy with the reference on each sample's completion."""
        ours = map(torch.tensor, self.policy.score(samples))
        with self.lora.acting_as(REFERENCE):
            pairs = zip(ours, map(torch.tensor, self.policy.score(samples)), strict=True)
        estimator = self.config.algo.kl.estimator
        return [
            Divergence((own - base).sum().item(), estimate_kl(own, base, estimator).sum().item()) for own, base in pairs
        ]

    def adapter_shard(self, layers: range, probe: Probe | None = None) -> Shard:
        """Returns this rank's factors for some layers, on the host and under their global names."""
        return self.lora.shard(layers, probe).on_host(self.dtype)

    def open_channel(self, membership: Membership) -> None:
        self.close_channel()
        self.channel: Channel = Channel(self.ranks.device, self.dtype, membership)

    def close_channel(self) -> None:
        if hasattr(self, "channel"):
            self.channel.abort()
            del self.channel

    def post_adapter(self, layers: range, probe: Probe | None) -> ShardHeader:
        """Readies that shard for `send_adapter`, on the device."""
        return self.channel.post(self.lora.shard(layers, probe))

    def send_adapter(self, *headers: ShardHeader) -> None:
        self.channel.exchange(headers)

    def write_adapter(self, folder: Path, *shards: Shard) -> None:
        """Writes the adapter in PEFT's format. Only one rank is called, with the shards of all."""
        save_adapter(folder, self.lora.spec, self.lora.spec.assemble(shards), self.config.model.path)

    def warm_start(self, folder: Path) -> None:
        """Loads an adapter's folder or a checkpoint, after `reset`. The targets that it lacks stay fresh."""
        if is_checkpoint(folder):
            checkpoint.load(folder, self.lora, None)
        else:
            self.lora.fill(partial(AdapterFile(folder, self.lora.spec).read, seed=self.config.run.seed))

    def require_updates(self, count: int) -> None:
        """Raises if a step has failed between two of its updates, which leaves a state that no step had."""
        if self.optimizer.steps != count:
            raise PostrainError("The trainer has made a part of the next step's updates.")

    def begin_save(self, request: SaveRequest, *shards: Shard) -> None:
        """Copies this rank's state, and starts writing it in the background.

        The rank that is given all `shards` also writes the adapter.
        """
        return_free_memory()  # the copy would not fit into the gaps that the activations left
        adapter = partial(self.write_adapter, request.adapter, *shards) if shards else None
        self.saver.begin(request, checkpoint.snapshot(self.lora, self.optimizer), adapter)

    def finish_save(self, wait: bool) -> bool:
        """Returns whether nothing is being written any more, and raises if the writing has failed."""
        return self.saver.finish(wait)

    def load_checkpoint(self, folder: Path, optimizer_steps: int) -> None:
        checkpoint.load(folder, self.lora, self.optimizer)
        self.optimizer.steps = optimizer_steps

    def release(self) -> None:
        """Leaves the GPU's memory to a sampler on the same one."""
        if self.config.cluster.offload:
            self.offload.to_host()
        free_decode_buffers()
        torch.cuda.empty_cache()

    def restore(self) -> None:
        """Takes back what `release` gave up."""
        self.offload.to_device()

    def audit(self) -> Audit:
        state = {
            ADAPTER: self.lora.parameters.values(),
            FROZEN_ADAPTERS: [tensor for adapter in self.lora.frozen.values() for tensor in adapter.values()],
            GRADIENTS: self.optimizer.gradients.values(),
            OPTIMIZER: [tensor for moment in self.optimizer.moments.values() for tensor in moment.values()],
        }
        return audit(base_weights(self.model), state, mapped_experts.mapped_tensors(self.model))
