"""Keeps more groups under way than a step trains on, so that the step need not wait for its longest samples."""

from collections.abc import Callable, Sequence

from postrain.cluster.samplers import Replica
from postrain.config import Config
from postrain.orchestrator.episode_pool import EpisodePool, OnGroup
from postrain.orchestrator.episodes import EpisodeFunction
from postrain.samples import derive_seed
from postrain.tasks.data.prompts import PromptBatch
from postrain.tasks.summary import Group


class CarryOver:
    """The groups that have begun and are in no batch yet. A group is known by its prompt's place in the stream.

    A batch takes every group that is due, however long it has to wait, and fills up with the first others to end.
    So each group is trained on, at most `rollout.carry_over_steps` after the step in which it began.
    """

    def __init__(self, config: Config, replicas: Sequence[Replica], check_stop: Callable[[], None]) -> None:
        self._config = config
        limits = config.rollout.dp, config.env.concurrency, config.rollout.max_sequences
        self._pool = EpisodePool(replicas, check_stop, *limits)
        self._due: dict[int, int] = {}  # the last step for each group
        self._ended: dict[int, Group] = {}

    @property
    def places(self) -> tuple[int, ...]:
        return tuple(self._due)

    @property
    def sampled_tokens(self) -> int:
        return self._pool.sampled_tokens

    def room(self, step: int) -> int:
        """Returns how many groups may begin in this step.

        The run's last step leaves none over. With `env.concurrency`, nor does one that is followed by an evaluation.
        """
        config = self._config
        evaluates = config.eval.size and config.eval.every and step % config.eval.every == 0
        leaves_none = step >= config.run.steps or (evaluates and config.env.concurrency)
        return config.rollout.prompts_per_step + (0 if leaves_none else config.rollout.extra_groups) - len(self._due)

    def sample(self, step: int, drawn: PromptBatch, episode: EpisodeFunction, on_group: OnGroup) -> None:
        """Begins groups on the drawn prompts, and samples until it has given `on_group` a batch, by their places."""
        rollout = self._config.rollout
        new = {place: (prompt, self._seeds(place)) for place, prompt in zip(drawn.places, drawn.prompts, strict=True)}
        self._due |= dict.fromkeys(new, step + rollout.carry_over_steps)
        awaited = {place for place, last in self._due.items() if last <= step}
        free = rollout.prompts_per_step - len(awaited)

        def offer(place: int, group: Group) -> None:
            nonlocal free
            if place in awaited:
                awaited.remove(place)
            elif free:
                free -= 1
            else:
                self._ended[place] = group
                return
            del self._due[place]
            on_group(place, group)

        for place in sorted(self._ended):
            offer(place, self._ended.pop(place))
        self._pool.sample(episode, new, offer, lambda: not awaited and not free)

    def close(self) -> None:
        self._pool.close()

    def _seeds(self, place: int) -> list[int]:
        return [derive_seed(self._config.run.seed, "group", place, i) for i in range(self._config.rollout.group_size)]
