from contextlib import ExitStack, closing

import pytest

from tests.tasks.chat_forms import Chat, said
from tests.tasks.tool_forms import FORMS, Script, play

HOOK = """
import builtins
def agent(client, row):
    return builtins.agent_under_test(client, row)
"""


class Stage:
    """Plays episodes with a function of the test's as `env.agent`, through the real endpoint."""

    def __init__(self, folder, monkeypatch, stack):
        self.folder = folder
        self._monkeypatch = monkeypatch
        self._stack = stack

    def set_up(self, form="glm5.2", **overrides):
        self.model = Chat(self.folder, FORMS[form])
        (self.folder / "hook.py").write_text(HOOK)
        rows = overrides.pop("rows", [{"prompt": [said("user", "Go.")], "answer": 42}])
        settings = {"env__agent": f"{self.folder}/hook.py:agent", "rollout__max_prompt_tokens": 3000}
        self.task = self._stack.enter_context(closing(self.model.task(rows, **settings | overrides)))
        return self

    def play(self, agent, answer, count=1):
        self._monkeypatch.setattr("builtins.agent_under_test", agent, raising=False)
        self.script = Script(self.model, answer)
        return play(self.task, self.script, count)

    def one(self, agent, answer):
        """Returns an episode that has not failed, as it would for a failed assertion of the agent's."""
        (episode,) = self.play(agent, answer)
        assert episode.failure is None
        return episode


@pytest.fixture
def stage(tmp_path, monkeypatch):
    with ExitStack() as stack:
        yield Stage(tmp_path, monkeypatch, stack)
