import pytest

from postrain.tasks.task import Task
from tests.support.models import make_config
from tests.support.tasks import CLEAN


@pytest.fixture
def task(models, tmp_path):
    def make(text=CLEAN, encoding="utf-8", reward=None, name="rows.jsonl", **overrides):
        if text is not None:
            (tmp_path / name).write_bytes(text.encode(encoding))
        if reward:
            (tmp_path / "mine.py").write_text(reward)
            overrides = {"reward__fn": f"{tmp_path}/mine.py:score"} | overrides
        made = Task(make_config(**{"data__train": str(tmp_path / name)} | overrides), models("glm", "experts"))
        made.check(0, 100)
        return made

    return make
