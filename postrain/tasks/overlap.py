"""Which prompts are held-out ones, and what to do about those that a training source has too."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from postrain.tasks.identity import Identity
from postrain.tasks.sources import GENERATOR


class HeldOutKeys:
    """A key for each held-out prompt, which its copies share.

    The question alone makes the key, unless the held-out rows themselves use one question for several tasks, as when
    each says "Guess the word" and an environment reads the word from a column.
    """

    def __init__(self, identities: Sequence[Identity]) -> None:
        self._identities = identities
        self._by_task = len(set(identities)) > len({each.question for each in identities})
        self.keys = list(map(self._key, identities))
        self._distinct = set(self.keys)

    def _key(self, identity: Identity) -> bytes:
        return identity.task if self._by_task else identity.question

    def __contains__(self, identity: Identity) -> bool:
        return self._key(identity) in self._distinct

    def found_in(self, digests: Collection[bytes]) -> list[bool]:
        """For each held-out prompt, whether it is among these digests of other prompts."""
        return [key in digests for key in self.keys]

    def count_similar(self, digests: Collection[bytes]) -> int:
        """Counts the held-out prompts of which only the question is among these digests."""
        return sum(each.question in digests and self._key(each) not in digests for each in self._identities)


@dataclass(frozen=True)
class Overlap:
    """Between the held-out prompts and one training source."""

    source: str
    held_out: int
    shared: int  # held-out prompts that were seen in the source
    similar: int  # those with only their question in it
    sampled: bool  # whether the source has more rows than were looked at
    kept_out: bool  # whether training skips every held-out prompt in the source, seen or not

    def messages(self) -> list[str]:
        bound = "at least " if self.sampled and self.shared < self.held_out else ""
        shared = f"{bound}{self.shared} of the {self.held_out} held-out prompts are also in {self.source}"
        lines = []
        if not self.kept_out:
            lines.append(
                f"Warning: {shared}, which has too few other rows to leave them out of training. eval/reward is "
                "therefore not held out. Lower eval.size, or set data.eval to other prompts."
            )
        elif self.shared and not self.source.startswith(GENERATOR):  # for which that goes without saying
            lines.append(f"{shared[0].upper()}{shared[1:]}, and are left out of training.")
        if self.similar:
            lines.append(
                f"{self.similar} of the {self.held_out} held-out prompts have the text of rows of {self.source}, but "
                "other system messages, tools or columns for the environment. They count as other prompts."
            )
        return lines


def find_overlap(
    keys: HeldOutKeys, source: str, size: int, sample: Sequence[Identity], sampled: bool, own: Sequence[Identity]
) -> Overlap:
    """Judges a source of `size` rows from a sample of them. `own` are the held-out prompts that were taken from it.

    Held-out prompts are kept out unless they are most of the source. A source that was named for both uses is meant to
    be split, however many copies of those rows it has.
    """
    digests = {digest for identity in (*sample, *own) for digest in identity}
    skipped = sum(identity in keys for identity in sample)
    can_split = 0 < 2 * len(own) <= size
    kept_out = 2 * skipped <= len(sample) or (can_split and skipped < len(sample))
    return Overlap(source, len(keys.keys), sum(keys.found_in(digests)), keys.count_similar(digests), sampled, kept_out)
