"""Decides whether the trainer computes with the sampler's packed experts, so that a device holds them only once."""

from postrain.config import Config
from postrain.errors import PostrainError
from postrain.models.architecture import Architecture
from postrain.nvfp4.formats import FormatLookup


def _experts_of(rank: int, ways: int, count: int) -> range:
    """Returns a rank's experts where they are spread `ways` ways. Both engines deal them out in this order."""
    share = count // ways
    return range(rank % ways * share, (rank % ways + 1) * share)


def sharing_fault(config: Config, architecture: Architecture, formats: FormatLookup) -> str | None:
    """Says why the trainer cannot use the sampler's experts in this layout, or returns None.

    The trainer's rank `i` has the device of the samplers' rank `i`, which must hold all of its experts, whole.
    """
    trainer = config.trainer
    rollout = config.rollout
    samplers = rollout.workers * rollout.ranks
    if not config.cluster.colocate:
        return "with cluster.colocate=false the engines are on different devices"
    if config.cluster.offload:
        return "cluster.offload=true moves the sampler's weights off the GPU while the trainer needs them"
    if not any(formats(each.weight_name()).quantized for each in architecture.projections() if each.experts):
        return "the model's experts are not quantized"
    if trainer.workers > samplers:
        return f"the trainer has {trainer.workers} ranks, and only {samplers} of them have a sampler rank beside them"
    if rollout.ep < rollout.ranks:
        return "without rollout.expert_parallel=true a sampler rank holds slices of experts, and no whole ones"
    for rank in range(trainer.workers):
        needed = _experts_of(rank, trainer.ep, architecture.experts.count)
        held = _experts_of(rank, rollout.ep, architecture.experts.count)
        if needed[0] not in held or needed[-1] not in held:
            return (
                f"trainer rank {rank} needs experts {needed[0]} to {needed[-1]}, and the sampler rank beside it holds "
                f"{held[0]} to {held[-1]}; trainer.ep={rollout.ep} would match"
            )
    return None


def shares_experts(config: Config, architecture: Architecture, formats: FormatLookup) -> bool:
    """Returns whether a run's trainer maps the sampler's packed experts, and so allocates none."""
    return config.cluster.share_base is not False and sharing_fault(config, architecture, formats) is None


def require_sharing(config: Config, architecture: Architecture, formats: FormatLookup) -> None:
    """Refuses `cluster.share_base=true` for a layout that cannot share."""
    if config.cluster.share_base and (fault := sharing_fault(config, architecture, formats)):
        raise PostrainError(
            f"cluster.share_base=true is impossible: {fault}. "
            "With cluster.share_base=null, each engine then holds its own experts."
        )
