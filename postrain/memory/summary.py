"""What `python -m postrain plan` prints: a run's memory and, on GPUs, its estimated time and the layout to use."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from postrain.config import as_overrides
from postrain.memory.carry_over_gain import ASSUMED_TAIL, carry_over_gain
from postrain.memory.footprint import ModelFootprint
from postrain.memory.plan import Plan
from postrain.memory.search import Proposal, fastest_layout
from postrain.memory.share_base import sharing_fault
from postrain.memory.step_time import StepTime, assumptions, step_time
from postrain.memory.table import table


@dataclass(frozen=True)
class Summary:
    """A run's plan and verdict, with what only the `plan` command works out."""

    model: ModelFootprint
    plan: Plan
    verdict: str

    @property
    def _allowed_devices(self) -> int:
        return self.plan.hardware.gpus or self.plan.devices

    @cached_property
    def proposal(self) -> Proposal | None:
        """The search's layout, or None on a CPU and where none fits on the GPUs that the run may use."""
        return fastest_layout(self.model, self.plan.hardware, self._allowed_devices) if self.model.gpu else None

    @cached_property
    def _carry_over_gain(self) -> float | None:
        return None if self.model.config.is_sft else carry_over_gain(self.model, self.plan.hardware)

    @property
    def _sharing_fault(self) -> str | None:
        model = self.model
        if model.config.cluster.share_base is False:
            return None
        return sharing_fault(model.config, model.architecture, model.formats)

    def as_json(self) -> dict[str, Any]:
        result = self.plan.as_json() | {"verdict": self.verdict, "sharing_fault": self._sharing_fault}
        result |= {"estimates": None, "proposal": None}
        if self.model.gpu:
            assumed = list(assumptions(self.model, self.plan.hardware))
            more = {"assumptions": assumed, "carry_over_gain": self._carry_over_gain}
            result["estimates"] = _seconds(step_time(self.model, self.plan)) | more
        if proposal := self.proposal:
            result["proposal"] = {
                "overrides": as_overrides(proposal.changes_from(self.model.config)),
                "devices": proposal.plan.devices,
                "kv_cache_sequences": proposal.plan.kv_cache_sequences,
                "estimates": _seconds(proposal.time),
            }
        return result

    def as_text(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield table(self.plan)
        if fault := self._sharing_fault:
            yield f"Each engine holds its own experts, because {fault}."
        if self.model.gpu:
            yield ""
            yield f"Estimated, not measured: {_minutes(step_time(self.model, self.plan))}. The estimates assume:"
            yield from (f"  {sentence}" for sentence in assumptions(self.model, self.plan.hardware))
            if gain := self._carry_over_gain:
                yield f"With {ASSUMED_TAIL}, rollout.carry_over=true would be {gain:.2f} times as fast as false."
            yield ""
            yield from self._proposal_lines()
        yield self.verdict

    def _proposal_lines(self) -> Iterator[str]:
        gpus = f"{self._allowed_devices} GPU" + "s" * (self._allowed_devices > 1)
        if (proposal := self.proposal) is None:
            yield f"The search found no layout that fits on {gpus}."
        elif changes := proposal.changes_from(self.model.config):
            yield f"For up to {gpus}, the search proposes this layout, with an estimated {_minutes(proposal.time)}:"
            yield f"  {as_overrides(changes)}"
        else:
            yield f"This is the layout that the search proposes for up to {gpus}."
        if proposal and (lowest := proposal.lowest_estimate):
            changes = lowest.changes_from(proposal.config)
            saving = 1 - lowest.time.step_s / proposal.time.step_s
            yield f"On paper, adding {as_overrides(changes)} saves {saving:.0%} of a step, but has larger activations."


def _seconds(time: StepTime) -> dict[str, float]:
    return {"sampling_s": time.sampling_s, "update_s": time.update_s, "step_s": time.step_s}


def _minutes(time: StepTime) -> str:
    if not time.sampling_s:
        return f"{time.update_s / 60:.1f} minutes to update"
    return f"{time.sampling_s / 60:.1f} minutes to sample and {time.update_s / 60:.1f} to update"
