"""Lets vLLM report the experts that it chose when each tensor-parallel rank has a scheduler of its own."""

from types import SimpleNamespace

from vllm.distributed.aux_output_connector import worker


def record_routes_on_every_rank() -> None:
    """Tells vLLM's record of routed experts that this rank is the first, whichever it is.

    vLLM keeps that record on the first rank only, and has no setting for it. Every other rank's scheduler would fail.
    """
    worker.get_tp_group = lambda: SimpleNamespace(is_first_rank=True)
