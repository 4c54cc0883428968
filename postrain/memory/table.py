"""A plan as text."""

from collections.abc import Iterable, Iterator

from postrain.memory.hardware import GB
from postrain.memory.plan import PHASES, Plan


def _row(label: str, sizes: Iterable[int]) -> str:
    return f"{label:<22}" + "".join(f"{size / GB:9.2f}" if size else f"{'-':>9}" for size in sizes)


def _lines(plan: Plan) -> Iterator[str]:
    yield f"{'GB':<22}" + "".join(f"{phase:>9}" for phase in PHASES)
    sides = {"Trainer process": plan.trainer} | ({"Rollout process": plan.rollout} if plan.has_sampler else {})
    for title, phases in sides.items():
        yield _row(title, (phases[phase].total() for phase in PHASES))
        for name in dict.fromkeys(name for sizes in phases.values() for name in sizes):
            yield _row(f"  {name}", (phases[phase][name] for phase in PHASES))
    if plan.hardware.gpu:
        yield _row("Fullest GPU", map(plan.device, PHASES))
    yield _row("Host memory per node", plan.host.values())
    yield ""
    if shared := max(plan.shared_bytes):
        yield f"The trainer computes with {shared / GB:.2f} GB of the sampler's packed experts, and holds no copy."
    if plan.has_sampler:
        yield f"The KV cache holds {plan.kv_cache_sequences} sequences of the longest length per replica."
    if plan.route_bytes:
        yield f"Of the host's memory, the routes take up to {plan.route_bytes / GB:.2f} GB, in Ray's object store."
    one = plan.checkpoint_bytes / GB
    samples = plan.sample_bytes / GB
    total = plan.disk_bytes / GB
    yield f"The run takes up to {total:.2f} GB of disk: a checkpoint {one:.2f} GB, and all samples {samples:.2f} GB."


def table(plan: Plan) -> str:
    return "\n".join(_lines(plan))


def verdict(plan: Plan, remedies: list[str]) -> str:
    """Says whether the run fits, and if not, why and which of the `remedies` would help."""
    hardware = plan.hardware
    if not (faults := plan.faults()):
        gpu = [f"the {hardware.gpu} ({hardware.gpu_bytes / GB:.0f} GB)"] if hardware.gpu else []
        host = [f"{hardware.host_bytes / GB:.0f} GB of host memory"] if hardware.host_bytes else []
        return f"The run fits {' and '.join(gpu + host)}." + ("" if host else " Set memory.host_gb to check the host.")
    advice = "Each of these would fit:" if remedies else "No simple change makes it fit."
    return "\n".join(["The run does not fit.", *faults, advice, *(f"  {remedy}" for remedy in remedies)])
