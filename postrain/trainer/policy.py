"""Runs packs through this rank's part of the model, on Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from postrain.config import Config
from postrain.models.kernels import shares_prompts
from postrain.samples import Sample
from postrain.tasks.own_objective.loss import OwnLoss
from postrain.trainer.head import Head
from postrain.trainer.lora import Lora
from postrain.trainer.model import head_weight
from postrain.trainer.packing import Pack, build_pack, plan_packs


@dataclass(frozen=True)
class Policy:
    """The model with its adapter, as one trainer rank sees it.

    All ranks must make the same calls with the same samples: each takes its own share, and they exchange tokens in
    every expert layer.
    """

    model: Any
    lora: Lora
    config: Config
    own_loss: OwnLoss | None = None

    @property
    def head(self) -> Head:
        """The language-model head, which only the last pipeline stage has."""
        architecture = self.lora.spec.architecture
        rollout = self.config.rollout
        return Head(
            weight=head_weight(self.model),
            vocab=architecture.vocab,
            logit_scale=architecture.logit_scale,
            temperature=1.0 if self.config.is_sft else rollout.temperature,
            top_p=1.0 if self.config.is_sft else rollout.top_p,
            chunk_tokens=self.config.trainer.logit_chunk_tokens,
        )

    def my_packs(self, samples: Sequence[Sample]) -> list[Pack]:
        """Returns the packs of this rank's data-parallel replica."""
        ranks = self.lora.ranks
        share = shares_prompts(self.config, self.lora.spec.architecture)
        plan = plan_packs(samples, self.config.trainer.micro_batch_tokens, ranks.dp_size, share)
        return [build_pack(samples, trees, share, ranks.layout.tp, ranks.device) for trees in plan[ranks.dp_rank]]

    def run(self, packs: list[Pack], finish: Callable[[Pack, Tensor], Tensor | None], backward: bool) -> None:
        """Runs the packs forward, and with `backward` also back, on Megatron's pipeline schedule.

        The last stage calls `finish`, in order, with each pack and the `[sampled tokens, hidden]` states at its
        positions. For a backward pass, `finish` returns the loss.
        """

        def forward(iterator: Iterator[Pack], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            pack = next(iterator)

            def loss_func(hidden: Tensor) -> tuple[Tensor, Tensor, None]:
                if self.lora.ranks.layout.tp > 1:
                    hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
                loss = finish(pack, hidden[:, 0].index_select(0, pack.positions))
                return hidden.new_zeros(()) if loss is None else loss, pack.labels.new_zeros((), dtype=torch.int), None

            hidden = model(
                pack.input_ids,
                position_ids=None,
                attention_mask=None,
                packed_seq_params=pack.sequence_params(),
                output_processor=lambda hidden_states, **_: hidden_states,
            )
            return hidden, loss_func

        self.model.train(backward)
        with torch.set_grad_enabled(backward):
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iter(packs),
                model=[self.model],
                num_microbatches=len(packs),
                seq_length=max(pack.input_ids.shape[1] for pack in packs),
                micro_batch_size=1,
                forward_only=not backward,
            )

    def logprobs(self, packs: list[Pack]) -> dict[Pack, Tensor]:
        """Returns each pack's `[sampled tokens]` logprobs on the last stage, and nothing on the others."""
        results: dict[Pack, Tensor] = {}

        def keep(pack: Pack, hidden: Tensor) -> None:
            results[pack] = self.head.score(hidden, pack.labels)[0]

        self.run(packs, keep, backward=False)
        return results

    def logprobs_as(self, role: str, packs: list[Pack]) -> dict[Pack, Tensor]:
        """Returns those of the reference or of the teacher."""
        with self.lora.acting_as(role):
            return self.logprobs(packs)

    def score(self, samples: Sequence[Sample]) -> list[list[float]]:
        """Returns the logprobs of each sample's completion, on every rank."""
        mine = [
            (index, part.tolist())
            for pack, logprobs in self.logprobs(self.my_packs(samples)).items()
            for index, part in zip(pack.indices, logprobs.split(pack.lengths), strict=True)
        ]
        return [logprobs for _, logprobs in sorted(self.collect(mine))]

    def summed_entropy(self, samples: Sequence[Sample]) -> float:
        """Sums the entropy over the samples' completion tokens, on every rank."""
        sums: list[float] = []

        def keep(pack: Pack, hidden: Tensor) -> None:
            sums.append(self.head.score(hidden, pack.labels)[1].sum().item())

        self.run(self.my_packs(samples), keep, backward=False)
        return sum(self.collect(sums))

    def collect[T](self, results: list[T]) -> list[T]:
        """Gathers the last stage's results from all data-parallel replicas, and returns them on every rank."""
        gathered: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, results if self.lora.ranks.tp_rank == 0 else [])
        return [result for part in gathered for result in part]
