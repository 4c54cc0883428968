"""The exception that commands report without a traceback, and helpers for its messages."""

import difflib
from collections.abc import Iterable


class PostrainError(Exception):
    """A fault that the user can mend, such as a wrong setting, a bad row or a model that does not fit.

    Its message names the key, file, row or tensor, and the fix, so the commands print it without a traceback. If it
    ends a run, its `__notes__` say which step is saved:

        try:
            train(config)
        except PostrainError as error:
            print(error, *getattr(error, "__notes__", []))
    """


class PolicyDiverged(PostrainError):
    """The adapter after `version` steps makes logprobs that are not finite."""

    def __init__(self, version: int) -> None:
        super().__init__(version)
        self.version = version

    def __str__(self) -> str:
        fault = "The model computed a logprob that is not finite"
        if self.version > 0:
            return f"{fault} with the adapter of step {self.version}."
        return f"{fault} before any update. Check the weights in model.path, and in lora.init_from if that is set."


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns sentences that point from an unknown word to the nearest valid one, and list all of them."""
    known = sorted(choices)
    close = difflib.get_close_matches(word, known, n=1)
    return (f"Did you mean {close[0]}? " if close else "") + f"Choose from: {', '.join(known)}."


def some_of(names: Iterable[str]) -> str:
    """Returns the first few of possibly thousands of names, and how many more there are."""
    listed = sorted(names)
    limit = 3
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")


def first_line(error: BaseException) -> str:
    """Returns the first line of an error's message, or its type's name if it has no message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def with_notes(error: BaseException) -> str:
    """Returns the message, and below it what was added on the way out, such as which step is saved."""
    return "\n".join(filter(None, [str(error), *getattr(error, "__notes__", ())]))
