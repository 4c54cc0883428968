"""Imports one of the user's functions, and calls it with the keywords that it takes."""

import inspect
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch

from postrain.errors import PostrainError
from postrain.tasks import user_code
from postrain.tasks.user_modules import Snapshot

_KEYWORD_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class OwnFunction:
    """A function that a setting names as `file.py:function`. Pickled, it takes its files along as they were read."""

    key: str

    def __init__(self, name: str) -> None:
        self._name = name
        self._snapshot = Snapshot(user_code.folder_of(name))
        self._parameters  # noqa: B018  (reads the files)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_function", "_parameters")}

    @cached_property
    def _function(self) -> Any:
        return user_code.load(self._name, self.key, self._snapshot)

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self._function).parameters.values())

    def asks_for(self, keyword: str) -> bool:
        return any(each.name == keyword for each in self._parameters)

    def _fault(self, what: str) -> PostrainError:
        return PostrainError(f"{self.key}={self._name} {what}")

    def _call(self, offered: Mapping[str, Any]) -> Any:
        """Calls the function with those of the keywords that it takes."""
        named = [each for each in self._parameters if each.kind in _KEYWORD_KINDS]
        if missing := [each.name for each in named if each.default is each.empty and each.name not in offered]:
            raise self._fault(f"asks for {missing[0]}. The keywords are {', '.join(offered)}.")
        takes_all = any(each.kind is each.VAR_KEYWORD for each in self._parameters)
        wanted = offered.keys() if takes_all else offered.keys() & {each.name for each in named}
        function = self._function
        self._snapshot.activate()
        try:
            return function(**{name: offered[name] for name in wanted})
        except torch.OutOfMemoryError:
            raise
        except (Exception, SystemExit) as error:
            raise self._fault(f"raised {user_code.describe(error, self._name)}") from None
