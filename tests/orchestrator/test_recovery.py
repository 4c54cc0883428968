"""When to try again, and what to say. tests/end_to_end has the real faults."""

from types import SimpleNamespace

import pytest
import torch

from postrain.cluster.faults import ActorLost
from postrain.cluster.host import Host
from postrain.config import Config
from postrain.errors import PostrainError
from postrain.orchestrator.recovery import Recovery
from postrain.store.checkpoints import Progress


def test_restarts_end_unless_the_run_gets_further_than_before():
    recovery = Recovery(SimpleNamespace(config=Config(), start=SimpleNamespace(progress=Progress(0, step=10))), None)

    def fail_after(step):
        for done in range(11, step + 1):
            recovery.record_step(done)
        recovery.record_failure(ActorLost("rollout-0-0 died.", ["rollout-0-0"]), with_trainer=False)

    for step in (11, 11, 11, 12, 13, 13, 12):
        fail_after(step)
    with pytest.raises(PostrainError, match=r"rollout-0-0 died.\n.*cluster.restarts=3.*lower rollout.kv_cache_gb"):
        fail_after(13)


def cuda_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.mark.parametrize("work", [lambda: torch.empty(1 << 60), lambda: bytearray(1 << 60), cuda_out_of_memory])
@pytest.mark.parametrize(
    ("name", "setting"), [("trainer-1", "trainer.micro_batch_tokens"), ("rollout-0-0", "rollout.kv_cache_gb")]
)
def test_running_out_of_memory_names_a_setting_and_is_not_tried_again(work, name, setting):
    host = Host.__new__(Host)
    host._name = name
    host._engine = SimpleNamespace(work=work)
    with pytest.raises(PostrainError, match=f"{name} ran out of memory in work: lower {setting}") as raised:
        host.call("work")
    assert not isinstance(raised.value, ActorLost)
