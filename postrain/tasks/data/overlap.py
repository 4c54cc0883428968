"""Which prompts are held-out ones, and what to do about those that a training source has too."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from postrain.tasks.data.identity import Identity
from postrain.tasks.data.sources import GENERATOR


def _with_several_tasks(identities: Iterable[Identity]) -> set[bytes]:
    """Returns the questions that stand for several tasks, as "Guess the word" does if a column holds the word."""
    counts = Counter(each.question for each in set(identities))
    return {question for question, count in counts.items() if count > 1}


class HeldOutKeys:
    """A key for each held-out prompt, which its copies share.

    It is the question, unless the held-out rows themselves use that question for several tasks.
    """

    def __init__(self, identities: Sequence[Identity]) -> None:
        self.identities = identities
        self.by_task = _with_several_tasks(identities)
        self.keys = [each.task if each.question in self.by_task else each.question for each in identities]

    def found_in(self, digests: Collection[bytes]) -> list[bool]:
        """Returns, for each held-out prompt, whether it is among these digests of other prompts."""
        return [key in digests for key in self.keys]

    def count_similar(self, digests: Collection[bytes]) -> int:
        """Counts the held-out prompts of which only the question is among these digests."""
        return sum(each.question in digests for each in self.identities) - sum(self.found_in(digests))


@dataclass(frozen=True)
class SourceSample:
    """Some or all of the rows of one training source."""

    source: str
    size: int  # of the source
    rows: Sequence[Identity]
    is_partial: bool
    own: Sequence[Identity]  # the held-out prompts that were taken from this source

    @property
    def can_split(self) -> bool:
        """Whether the source was named for both uses and is at most half held out. It is then meant to be split."""
        return 0 < 2 * len(self.own) <= self.size

    def set_aside(self) -> set[bytes]:
        """Returns the questions of the held-out part of a source that is split, if its other part has others."""
        questions = {each.question for each in self.own}
        return questions if self.can_split and any(row.question not in questions for row in self.rows) else set()


@dataclass(frozen=True)
class Overlap:
    """What one training source has in common with the held-out prompts, and what training skips because of it."""

    source: str
    skipped: set[bytes]  # the digests of the questions and tasks that training skips, seen in the source or not
    kept_out: bool  # whether those cover every held-out prompt
    held_out: int
    shared: int  # held-out prompts that were seen in the source; unless kept_out, only those that are trained on
    similar: int  # those whose question is trained on as another task
    share_left: float  # of the source's rows
    is_partial: bool  # whether the source has more rows than were looked at

    def skips(self, identity: Identity) -> bool:
        return not self.skipped.isdisjoint(identity)

    def messages(self) -> list[str]:
        """Returns what the console should say about this source."""
        bound = "at least " if self.is_partial and self.shared < self.held_out else ""
        shared = f"{bound}{self.shared} of the {self.held_out} held-out prompts are also in {self.source}"
        lines = []
        if not self.kept_out:
            lines.append(
                f"Warning: {shared}, which has too few other rows to leave them out of training. eval/reward is "
                "therefore not held out. Lower eval.size, or set data.eval to other prompts."
            )
        elif self.shared and not self.source.startswith(GENERATOR):  # for which that goes without saying
            left = f" That leaves {self.share_left:.0%} of its rows." if self.share_left < 0.5 else ""
            lines.append(f"{shared[0].upper()}{shared[1:]}, and are left out of training.{left}")
        if self.similar:
            lines.append(
                f"Warning: {self.similar} of the {self.held_out} held-out prompts have the text of rows of "
                f"{self.source} that are still trained on, as they have other system messages, tools or columns for "
                "the environment. Unless those make them other tasks, eval/reward is not held out."
            )
        return lines


def find_overlaps(keys: HeldOutKeys, samples: Sequence[SourceSample]) -> list[Overlap]:
    """Decides which rows of each source training skips. What one source sets aside is skipped in all."""
    set_aside = {question for sample in samples for question in sample.set_aside()}
    return [_overlap(keys, sample, set_aside) for sample in samples]


def _skipped(keys: HeldOutKeys, sample: SourceSample, set_aside: set[bytes]) -> set[bytes] | None:
    """Returns the digests that keep the held-out prompts out of a source, or None if too little of it would be left.

    A question is skipped whole, unless the source uses it for several tasks, and either the held-out rows do too or
    the source cannot do without it.
    """
    rows = [row for row in sample.rows if row.question not in set_aside]
    with_other_tasks = {row.question for row in set(rows).difference(keys.identities)}
    varied = _with_several_tasks(rows) & with_other_tasks
    for by_task in (varied & keys.by_task, varied):
        digests = {each.task if each.question in by_task else each.question for each in keys.identities}
        left = sum(digests.isdisjoint(row) for row in rows)
        if 2 * left >= len(rows) or (sample.can_split and left):
            return digests
    return None


def _overlap(keys: HeldOutKeys, sample: SourceSample, set_aside: set[bytes]) -> Overlap:
    digests = _skipped(keys, sample, set_aside)
    kept_out = digests is not None
    skipped = digests or set_aside
    seen = {digest for row in (*sample.rows, *sample.own) for digest in row}
    shared = similar = 0
    for each in keys.identities:
        is_trained_on = each.question in seen and each.question not in skipped
        if kept_out:
            shared += (each.task if is_trained_on else each.question) in seen
            similar += is_trained_on
        else:
            shared += is_trained_on
    share_left = sum(map(skipped.isdisjoint, sample.rows)) / max(1, len(sample.rows))
    return Overlap(sample.source, skipped, kept_out, len(keys.keys), shared, similar, share_left, sample.is_partial)
