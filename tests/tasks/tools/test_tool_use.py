"""Episodes with native tools, on a sampler that follows a script."""

import json
import time

import pytest

from postrain.errors import PostrainError
from postrain.models.families import FAMILIES
from postrain.tasks.chat.parsers import FAMILY_PARSERS
from postrain.tasks.summary import summarize
from tests.support.tasks import score
from tests.tasks.chat_forms import Chat, said
from tests.tasks.tool_forms import FORMS, Script, play, trained_tokens

TOOLS = '''
import asyncio, enum, os, sys, time
notes = []

class Shade(enum.Enum):
    dark = "dark"

    @classmethod
    def _missing_(cls, value):
        return cls[value.lower()]

def paint(shade: Shade):
    """Paints.

    Args:
        shade: Which.
    """

def add(a: int, b: int = 1) -> int:
    """Adds.

    Args:
        a: One.
        b: Another.
    """
    notes.append(a)
    return a + b

async def recall(json: str) -> dict:
    """Says what was added.

    Args:
        json: A label.
    """
    return {json: notes}

def misbehave(how: str):
    """Goes wrong.

    Args:
        how: In which way.
    """
    if how == "hang":
        time.sleep(30)
    if how == "compute":
        9**9**9
    if how == "crash":
        os._exit(4)
    if how == "exit":
        sys.exit(3)
    return {"mark": "<|end_of_text|>", "surrogate": "a\\ud800", "long": "x" * 5000}[how]

async def sleep():
    """Hangs."""
    await asyncio.sleep(30)

async def block():
    """Holds its event loop."""
    time.sleep(30)
'''
ASK = [said("system", "Use add, recall, misbehave, sleep, block or paint."), said("user", "What is 20 + 22?")]


def task_of(
    model, names=("add", "recall", "misbehave", "sleep", "block", "paint"), source=TOOLS, rows=None, **overrides
):
    (model.folder / "mine.py").write_text(source)
    settings = {"reward__fn": "exact_match", "rollout__max_prompt_tokens": 4000}
    tools = [f"{model.folder}/mine.py:{name}" for name in names]
    return model.task(rows or [{"prompt": ASK, "answer": 42}], env__tools=tools, **settings | overrides)


def call(name, number, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"id": f"functions.{name}:{number}", "type": "function", "function": function}


def granite_calls(*calls):
    return "<|tool_call|>" + json.dumps([{"name": name, "arguments": arguments} for name, arguments in calls])


@pytest.fixture
def granite(tmp_path):
    return Chat(tmp_path, FORMS["granite"])


def test_every_family_has_its_parsers():
    assert FAMILY_PARSERS.keys() == FAMILIES.keys()


@pytest.mark.parametrize("form", sorted(FORMS.keys() - {"granite"}))
def test_two_calls_in_the_familys_own_syntax_are_made_and_the_context_is_the_templates(tmp_path, form):
    model = Chat(tmp_path, FORMS[form])
    task = task_of(model)
    reasons = not form.startswith(("deepseek", "qwen3-coder"))
    calls = [call("add", 0, a=20, b=22), call("recall", 1, json="so far")]
    if form.startswith("deepseek"):  # whose templates take the arguments as text
        calls = [c | {"function": c["function"] | {"arguments": json.dumps(c["function"]["arguments"])}} for c in calls]
    turn = said("assistant", "", tool_calls=calls, **{"reasoning_content": "I need help."} if reasons else {})
    replies = [
        said("tool", text, name=each["function"]["name"], tool_call_id=each["id"])
        for each, text in zip(calls, ["42", '{"so far": [20]}'], strict=True)
    ]
    schemas = {"tools": task._toolbox.schemas}
    prompt, wanted = (model.ids(messages, **schemas) for messages in (ASK, [*ASK, turn, *replies]))
    assert wanted[: len(prompt)] == prompt
    end = next(i for i in range(len(prompt), len(wanted)) if wanted[i] in model.stops)
    written = model.turn(model.oracle.decode(wanted[len(prompt) : end]))
    last = model.turn(("<think>" * (form in ("glm4.5", "qwen3")) + "Good.</think>") * reasons + "42")

    (episode,) = play(task, script := Script(model, [written, last]))
    assert script.contexts == [prompt, wanted]
    assert trained_tokens(*episode.sequences) == written.ids + last.ids
    first, *_, final = episode.messages
    assert [each["function"]["arguments"] for each in first["tool_calls"]] == [{"a": 20, "b": 22}, {"json": "so far"}]
    assert first.get("reasoning_content", "").strip() == "I need help." * reasons
    assert (final["content"], final.get("reasoning_content", "")) == ("42", "Good." * reasons)
    assert episode.counts == {"tools/calls": 2, "tools/malformed": 0, "tools/errors": 0, "tools/timeouts": 0}
    assert score(task, [episode], 1)[0].reward == 1


def test_the_model_sees_the_schemas_that_transformers_makes_of_the_functions(granite):
    namespace = {}
    exec(TOOLS, namespace)
    task = task_of(granite, ["add", "recall"], rows=[{"prompt": "Plain text.", "answer": 1}])
    (prompt,) = task.prompts.draw(0, 1).prompts
    assert prompt.ids == granite.ids([said("user", "Plain text.")], tools=[namespace["add"], namespace["recall"]])


CASES = [
    (granite_calls(("add", {"a": "41"})), "42", None),
    (granite_calls(("recall", {"json": 7})), '{"7": [', None),
    (granite_calls(("misbehave", {"how": "surrogate"})), "a?", None),
    (granite_calls(("subtract", {})), "Error: there is no tool subtract. The tools are: add, ", "malformed"),
    (granite_calls(("add", {"a": "many"})), "Error: wrong arguments for add. a: Input should be a", "malformed"),
    (granite_calls(("add", {"b": 1})), "Error: wrong arguments for add. a: Field required", "malformed"),
    (granite_calls(("add", {"a": 1, "c": 1})), "Error: wrong arguments for add. c: Extra", "malformed"),
    (
        '<|tool_call|>[{"name": "add", "arguments": {"a": 1,, }}]',
        "Error: the arguments of add are not",
        "malformed",
    ),
    ("<|tool_call|> add(1, 2)", "Error: a tool call could not be read.", "malformed"),
    (granite_calls(("misbehave", {"how": "raise"})), "Error: KeyError: 'raise'", "errors"),
    (granite_calls(("misbehave", {"how": "exit"})), "Error: SystemExit: 3", "errors"),
    (granite_calls(("misbehave", {"how": "hang"})), "Error: misbehave took more than 2 seconds.", "timeouts"),
    (granite_calls(("sleep", {})), "Error: sleep took more than 2 seconds.", "timeouts"),
    (granite_calls(("paint", {"shade": "none"})), "Error: wrong arguments for paint. KeyError", "malformed"),
    (
        '<|tool_call|>[{"name": "add", "arguments": {"a": ' + "[" * 1100 + "]" * 1100 + "}}]",
        "Error: the arguments of add",
        "malformed",
    ),
    (granite_calls(("misbehave", {"how": "crash"})), "Error: misbehave ended its process, with status 4.", "errors"),
    (granite_calls(("misbehave", {"how": "compute"})), "Error: misbehave took more than 2 seconds.", "timeouts"),
    (granite_calls(("block", {})), "Error: block took more than 2 seconds.", "timeouts"),
]


def test_whatever_a_call_does_is_a_reply_and_a_metric_and_costs_no_other_call(granite):
    task = task_of(granite, env__timeout_s=2, rollout__max_tokens=3000)
    texts = iter(text for text, _, _ in CASES)
    script = Script(granite, lambda context: "42" if "<|start_of_role|>tool<" in context else next(texts))
    episodes = score(task, play(task, script, len(CASES)), len(CASES))
    for episode, (_, reply, metric) in zip(episodes, CASES, strict=True):
        assert episode.messages[1]["content"].startswith(reply)
        assert reply in granite.oracle.decode(episode.completion.ids)
        assert episode.reward == 1
        faults = {name: value for name, value in summarize([[episode]]).items() if name.startswith("tools/") and value}
        assert faults == {"tools/calls": 1} | ({f"tools/{metric}": 1} if metric else {})


@pytest.mark.parametrize(
    ("form", "text", "made"),
    [
        (
            "glm5.2",
            "</think><tool_call>unknown</tool_call><tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>",
            ["2"],
        ),
        ("qwen3", '<tool_call>\n{"name": "add", "arguments": {"a": }\n</tool_call>', []),
        ("minimax", "</think><minimax:tool_call>add 1</minimax:tool_call>", []),
        ("kimi", "</think><|tool_calls_section_begin|>add<|tool_calls_section_end|>", []),
    ],
)
def test_a_call_that_the_parser_drops_is_answered_too_also_twice_in_a_row(tmp_path, form, text, made):
    model = Chat(tmp_path, FORMS[form])
    (episode,) = play(task_of(model), Script(model, [text, text, "</think>42"]))
    replies = [message["content"][:35] for message in episode.messages if message["role"] == "tool"]
    assert replies == [*made, "Error: a tool call could not be rea"] * 2
    assert (episode.failure, episode.counts["tools/malformed"]) == (None, 2)


def test_a_call_that_is_only_thought_of_is_not_made(tmp_path):
    model = Chat(tmp_path, FORMS["qwen3"])
    (episode,) = play(task_of(model), Script(model, ["<think>No tool_call is needed.</think>42"]))
    assert (episode.text, episode.counts["tools/calls"]) == ("42", 0)


def test_reasoning_that_is_cut_off_is_no_answer(tmp_path):
    model = Chat(tmp_path, FORMS["glm5.2"])
    (episode,) = play(task_of(model, rollout__max_tokens=20), Script(model, ["With <tool_call> 42" + " so" * 50]))
    assert (episode.text, episode.messages[0]["reasoning_content"][:19]) == ("", "With <tool_call> 42")


def test_a_tool_cannot_write_a_special_token(granite):
    play(task_of(granite), script := Script(granite, [granite_calls(("misbehave", {"how": "mark"})), "42"]))
    assert script.contexts[1].count(granite.stops[0]) == script.contexts[0].count(granite.stops[0]) + 2


@pytest.mark.parametrize(
    ("settings", "how", "turns"),
    [({"env__max_turns": 3}, "mark", 3), ({}, "long", 1), ({"rollout__max_tokens": 20}, "mark", 1)],
)
def test_an_episode_that_runs_out_of_turns_or_tokens_is_truncated(granite, settings, how, turns):
    task = task_of(granite, **settings)
    (episode,) = play(task, Script(granite, lambda _: granite_calls(("misbehave", {"how": how}))))
    assert [message["role"] for message in episode.messages] == ["assistant", "tool"] * (turns - 1) + ["assistant"]
    assert episode.completion.finish_reason == "length"
    assert len(episode.completion.ids) <= task.config.rollout.max_tokens


MEETING = '''
import threading
barrier = threading.Barrier(40)

def meet():
    """Returns once all have called it."""
    return barrier.wait(30)
'''


def test_all_episodes_wait_for_their_tools_at_the_same_time(granite):
    script = Script(granite, lambda text: "42" if "<|start_of_role|>tool<" in text else granite_calls(("meet", {})))
    episodes = play(task_of(granite, ["meet"], MEETING), script, 40)
    assert {episode.messages[1]["content"] for episode in episodes} == set(map(str, range(40)))


def test_env_concurrency_limits_the_episodes_under_way(granite):
    under_way = []

    def answer(text):
        is_second = "<|start_of_role|>tool<" in text
        under_way.append(-1 if is_second else 1)
        time.sleep(0.01)
        return "42" if is_second else granite_calls(("add", {"a": 1}))

    play(task_of(granite, env__concurrency=3), Script(granite, answer), 10)
    assert max(sum(under_way[:end]) for end in range(21)) == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(a: int): pass", "needs a type hint for each parameter, and a docstring"),
        ('def f(a):\n  """Does.\n\n  Args:\n    a: One.\n  """', "missing a type hint"),
        ('def f(a: int):\n  """Does."""', "no description for the argument 'a'"),
        ('def f(**a: int):\n  """Does."""', r"cannot pass \*\*a"),
        ("class f: pass", "must be a function"),
    ],
)
def test_a_function_that_gives_no_schema_is_refused(granite, source, message):
    with pytest.raises(PostrainError, match=message):
        task_of(granite, ["f"], source)


def test_settings_under_which_the_model_could_not_use_the_tools_are_refused(tmp_path):
    model = Chat(tmp_path, FORMS["deepseek-v3.1"])
    with pytest.raises(PostrainError, match=r"line 1: env\.tools has tools, for which .* has no place"):
        task_of(model, rows=[{"prompt": "Hello", "answer": 1}])
    model = Chat(tmp_path, FORMS["glm5.2"])
    with pytest.raises(PostrainError, match=r"tools of its own, which would hide env\.tools"):
        task_of(model, rows=[{"prompt": ASK, "answer": 1, "tools": [{"name": "f", "parameters": {}}]}])
    with pytest.raises(PostrainError, match="two functions named add"):
        task_of(model, ["add", "add"])
    with pytest.raises(PostrainError, match="Did you mean hermes"):
        task_of(model, env__tool_parser="hermez")
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_moe"}')
    with pytest.raises(PostrainError, match=r"cannot read a call .* Set env\.tool_parser"):
        task_of(model)
    task = task_of(model, env__tool_parser="glm47", env__reasoning_parser="glm47")
    (episode,) = play(task, Script(model, ["Hm.</think><tool_call>recall</tool_call>", "</think>42"]))
    assert episode.messages[0]["tool_calls"][0]["function"]["name"] == "recall"
