"""The ways in which an actor fails."""

import re
from collections.abc import Iterable

from postrain.errors import PostrainError

_TRAINER = "trainer-"
_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|can(no|')t allocate memory|ALLOC_FAILED|bad_alloc", re.I)


class ActorLost(PostrainError):
    """These actors died, froze, hung or crashed. New ones may well succeed."""

    def __init__(self, message: str, names: Iterable[str]) -> None:
        self.names = frozenset(names)
        super().__init__(message, self.names)

    def __str__(self) -> str:
        return self.args[0]


class ActorCrashed(ActorLost):
    """It raised an exception, which may be the hardware's fault or the program's."""


def is_trainer(name: str) -> bool:
    return name.startswith(_TRAINER)


def trainer_name(rank: int) -> str:
    return f"{_TRAINER}{rank}"


def _memory_advice(name: str) -> str:
    if is_trainer(name):
        return "lower trainer.micro_batch_tokens or rollout.max_tokens, or set trainer.recompute=true"
    return "lower rollout.kv_cache_gb, rollout.batch_tokens or rollout.max_sequences"


def out_of_memory(name: str, method: str, detail: str) -> PostrainError:
    """Not an `ActorLost`, as a new actor would run out again."""
    return PostrainError(f"{name} ran out of memory in {method}: {_memory_advice(name)}.\n{detail}")


def given_up(lost: ActorLost, restarts: int) -> PostrainError:
    advice = f" If the system killed it for its memory, {_memory_advice(max(lost.names))}."
    end = f"The run ends, as cluster.restarts={restarts} restarts have not taken it further."
    return PostrainError(f"{lost}\n{end}{'' if isinstance(lost, ActorCrashed) else advice}")


def crash(name: str, method: str, summary: str) -> PostrainError:
    if _OUT_OF_MEMORY.search(summary):
        return out_of_memory(name, method, summary)
    return ActorCrashed(f"{name} failed in {method}. {summary}", [name])
