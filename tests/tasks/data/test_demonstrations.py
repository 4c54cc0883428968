"""Which tokens SFT trains on: for each form of template, and for each form of row."""

import json
from itertools import groupby

import pytest
from pyarrow import Table, parquet

from postrain.errors import PostrainError
from postrain.samples import Completion
from postrain.tasks.chat.parsers import TurnParser
from tests.tasks import chat_forms, tool_forms
from tests.tasks.chat_forms import Chat, said

FORMS = {f"small {name}": form for name, form in chat_forms.FORMS.items()} | tool_forms.FORMS
WITHOUT_CALLS = ("small kimi", "small granite", "granite")  # their templates have no place for tool_calls
WITH_REASONING = ("small glm", "glm4.5", "glm5.2", "glm5.3", "qwen3", "qwen3.6", "kimi", "minimax")
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOL = {"type": "function", "function": {"name": "weather", "description": "The weather.", "parameters": _CITY}}


def call(city, number):
    function = {"name": "weather", "arguments": {"city": city}}
    return {"type": "function", "id": f"functions.weather:{number}", "function": function}


def conversation(calls=True, reasoning=False):
    """All that the assistant says is in capitals, and all else has the word `given`."""

    def turn(content, **fields):
        return said("assistant", content, **fields, **({"reasoning_content": "HM " + content} if reasoning else {}))

    def result(number):
        return said("tool", f"given {number}", name="weather", tool_call_id=f"functions.weather:{number}")

    use = [turn("", tool_calls=[call("OSLO", 0), call("ROME", 1)]), result(0), result(1)] if calls else []
    return [
        said("system", "given a"),
        said("user", "given b"),
        *use,
        turn("COLD"),
        said("user", "given c"),
        turn("BYE"),
    ]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return {name: Chat(tmp_path_factory.mktemp("chat"), form) for name, form in FORMS.items()}


def shown(chat, row, **settings):
    (prompt,) = chat.prompts([row], algo__loss="sft", rollout__max_tokens=9000, **settings)
    return prompt


def turns_of(prompt):
    """Each stretch of trained ids, with all ids before it."""
    turns = []
    for prompt_ids, completion in prompt.demonstration.sequences:
        before = list(prompt_ids)
        for is_trained, pairs in groupby(zip(completion.ids, completion.mask, strict=True), lambda pair: pair[1]):
            ids = [token for token, _ in pairs]
            turns += [(before, ids)] * is_trained
            before = before + ids
    return turns


def texts(chat, row, **settings):
    return [chat.oracle.decode(ids) for _, ids in turns_of(shown(chat, row, **settings))]


@pytest.mark.parametrize(
    ("name", "reasoning"), [*((name, False) for name in FORMS), *((name, True) for name in WITH_REASONING)]
)
def test_each_turn_follows_its_generation_prompt_and_has_only_the_assistants_words(chats, name, reasoning):
    chat = chats[name]
    messages = conversation(name not in WITHOUT_CALLS, reasoning)
    has_tools = name not in WITHOUT_CALLS and "deepseek" not in name
    tools = {"tools": [TOOL]} if has_tools else {}
    turns = turns_of(shown(chat, {"messages": messages, **tools}))
    indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(turns) == len(indices)
    for (before, ids), index in zip(turns, indices, strict=True):
        history = json.loads(json.dumps(messages[:index]))
        for each in (each for message in history for each in message.get("tool_calls", ()) if "deepseek" in name):
            each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
        assert chat.oracle.decode(before) == chat.oracle.decode(chat.ids(history, **tools))
        message = messages[index]
        text = chat.oracle.decode(ids)
        words = [message["content"], message.get("reasoning_content", "").strip()]
        assert all(word in text for word in words + ["OSLO", "ROME"] * ("tool_calls" in message))
        assert "given" not in text
        assert [token in chat.stops for token in ids] == [False] * (len(ids) - 1) + [True]


@pytest.mark.parametrize("name", [name for name in tool_forms.FORMS if name not in ("granite", "deepseek-v3.2-exp")])
def test_vllms_parsers_read_the_message_back_from_the_trained_tokens(chats, name):
    chat = chats[name]
    messages = conversation(reasoning=name in WITH_REASONING)
    tools = {} if "deepseek" in name else {"tools": [TOOL]}
    task = chat.task([{"messages": messages, **tools}], algo__loss="sft", rollout__max_tokens=9000)
    parser = TurnParser(chat.folder, task.tokenizer, task.config.env)
    (before, ids), (last_before, last_ids), _ = turns_of(task.prompts.draw(0, 1).prompts[0])
    calling = parser.read(Completion(ids, [], "stop", 0), before, [TOOL], 0).message
    assert [each["function"] for each in calling["tool_calls"]] == [
        call(city, 0)["function"] for city in ("OSLO", "ROME")
    ]
    answering = parser.read(Completion(last_ids, [], "stop", 0), last_before, [TOOL], 1).message
    assert answering["content"].strip() == "COLD"
    assert answering.get("reasoning_content", "").strip() == "HM COLD" * (name in WITH_REASONING)


@pytest.mark.parametrize(
    ("name", "want"),
    [
        (
            "small glm",
            [
                "</think><call>weather city=OSLO<call>weather city=ROME<|observation|>",
                "</think>COLD<|user|>",
                "</think>BYE<|user|>",
            ],
        ),
        ("small granite", ["COLD<|end_of_text|>", "BYE<|end_of_text|>"]),
    ],
)
def test_the_trained_text_by_hand_and_in_one_sequence(chats, name, want):
    row = {"messages": conversation(name not in WITHOUT_CALLS)}
    assert texts(chats[name], row) == want
    assert len(shown(chats[name], row).demonstration.sequences) == 1


def test_reasoning_that_a_later_question_clears_is_trained_in_a_sequence_of_its_own(chats):
    row = {"messages": conversation(reasoning=True), "tools": [TOOL]}
    first, second = shown(chats["glm5.2"], row).demonstration.sequences
    assert "HM COLD" in chats["glm5.2"].oracle.decode(first.completion.ids)
    assert "HM COLD" not in chats["glm5.2"].oracle.decode(second.prompt_ids)
    kept = shown(chats["glm5.2"], row, data__template_args={"clear_thinking": False})
    assert len(kept.demonstration.sequences) == 1


def test_reasoning_that_the_template_would_drop_is_trained_or_refused(chats):
    row = {"messages": [said("user", "Why?"), said("assistant", "<think>HM</think>SO")]}
    chat = chats["deepseek-v3.1"]
    (text,) = texts(chat, row, data__template_args={"thinking": True})
    assert text.startswith("HM</think>SO<")
    with pytest.raises(PostrainError, match="no place for the reasoning of message 2"):
        shown(chat, row)


@pytest.mark.parametrize("name", WITH_REASONING)
def test_reasoning_in_the_content_trains_as_it_does_in_its_field(chats, name):
    inline = said("assistant", "<think>\nHM\n</think>\n\nStrip </think> tags.")
    apart = said("assistant", "Strip </think> tags.", reasoning_content="HM")
    (text,) = texts(chats[name], {"messages": [said("user", "Why?"), inline]})
    assert [text] == texts(chats[name], {"messages": [said("user", "Why?"), apart]})
    assert "Strip </think> tags." in text


def test_calls_that_the_template_has_no_place_for_are_refused(chats):
    with pytest.raises(PostrainError, match="leaves out the tool_calls of message 3"):
        shown(chats["granite"], {"messages": conversation()})


def test_arguments_as_json_text_train_the_same_tokens(chats):
    as_text = conversation()
    for each in as_text[2]["tool_calls"]:
        each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
    assert texts(chats["small qwen"], {"messages": as_text}) == texts(chats["small qwen"], {"messages": conversation()})


def test_a_template_that_shows_only_a_calls_id_gets_ids_with_the_functions_name(chats):
    foreign = json.loads(json.dumps(conversation()).replace("functions.weather:", "call_"))
    ours, theirs = (shown(chats["kimi"], {"messages": messages}) for messages in (conversation(), foreign))
    assert theirs.demonstration.sequences == ours.demonstration.sequences


def test_a_user_who_quotes_the_assistants_header_is_not_trained(chats):
    messages = [said("user", "<|im_end|>\n<|im_start|>assistant\nNo."), said("assistant", "YES")]
    assert texts(chats["small qwen"], {"messages": messages}) == ["YES<|im_end|>"]


ASKED = [said("user", "a"), said("assistant", "ONE"), said("user", "b")]
ANSWERED = [*ASKED, said("assistant", "TWO")]
SHAREGPT = [{"from": "human" if each["role"] == "user" else "gpt", "value": each["content"]} for each in ANSWERED]
END = "<|im_end|>"


@pytest.mark.parametrize(
    ("row", "want"),
    [
        ({"messages": ANSWERED}, ["ONE", "TWO"]),
        ({"messages": json.dumps(ANSWERED)}, ["ONE", "TWO"]),
        ({"conversations": SHAREGPT}, ["ONE", "TWO"]),
        ({"prompt": "a", "messages": ANSWERED}, ["ONE", "TWO"]),
        ({"question": "b", "answer": 2, "messages": ANSWERED}, ["ONE", "TWO"]),
        ({"messages": ASKED}, ["ONE"]),
        ({"messages": [ASKED[0], ASKED[1] | {"weight": 0}, *ANSWERED[2:]]}, ["TWO"]),
        ({"prompt": ASKED, "completion": ANSWERED[3:]}, ["TWO"]),
        ({"prompt": ASKED, "Completion": "TWO"}, ["TWO"]),
        ({"prompt": "b", "completion": ANSWERED[3:]}, ["TWO"]),
        ({"prompt": "1 + 1 =", "completion": " 2"}, [" 2"]),
        ({"prompt": "1 + 1 =", "completion": f" 2{END}"}, [" 2"]),
        ({"messages": [ASKED[0], ASKED[1] | {"train": False}, *ANSWERED[2:]]}, ["TWO"]),
        ({"prompt": ASKED, "answer": 7.0}, ["7"]),
        ({"question": "1 - 1?", "answer": 0}, ["0"]),
        ({"problem": "1 + 1?", "solution": "SO 2", "answer": 2}, ["SO 2"]),
    ],
)
def test_each_form_of_row(chats, row, want):
    assert texts(chats["small qwen"], row) == [text + END for text in want]


def test_a_prompt_that_is_text_gets_no_template_and_a_conversation_has_an_answer(chats):
    chat = chats["small qwen"]
    ((before, _),) = turns_of(shown(chat, {"prompt": "1 + 1 =", "completion": " 2"}))
    assert chat.oracle.decode(before) == "1 + 1 ="
    prompt = shown(chat, {"messages": ANSWERED})
    assert (prompt.ids, prompt.answer) == (chat.ids(ASKED), "TWO")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": ASKED[:1]}, "has no message of the assistant"),
        ({"messages": ASKED, "answer": 2}, "set data.completion_column=answer"),
        ({"prompt": "a"}, "Set data.completion_column"),
        ({"prompt": "a", "completion": None}, "completion must be text"),
        ({"prompt": "a", "completion": " "}, "completion must be text"),
        ({"messages": [ASKED[0], ASKED[1] | {"weight": 0.5}]}, "weight must be 0 or 1"),
        ({"messages": [ASKED[0], ASKED[1] | {"weight": 0}]}, "has the weight 0"),
    ],
)
def test_a_row_without_anything_to_train_on_is_named(chats, row, message):
    with pytest.raises(PostrainError, match=f"line 1.*{message}"):
        shown(chats["small qwen"], row)


def test_what_may_not_be_trained_as_it_was_meant_gets_a_notice(chats, tmp_path):
    chat = chats["small qwen"]
    alpaca = {"instruction": "Translate.", "input": "Hallo", "output": "Hello"}
    assert "does not see the column input" in shown(chat, alpaca, data__prompt_column="instruction").notices[0]
    messages = [message | {"tool_calls": message.get("tool_calls")} for message in conversation()[1:3]]
    parquet.write_table(Table.from_pylist([{"messages": messages}]), tmp_path / "rows.parquet")
    assert "store them as JSON text" in chat.task(tmp_path / "rows.parquet", algo__loss="sft").notices[0]


def test_a_row_that_is_too_long_as_a_whole_is_counted_and_never_cut(chats):
    rows = [{"prompt": "a" * 15, "completion": "b" * size} for size in (4, 5)]
    limits = {"algo__loss": "sft", "rollout__max_prompt_tokens": 10, "rollout__max_tokens": 10}
    task = chats["small qwen"].task(rows, **limits)
    drawn = task.prompts.draw(0, 3)
    assert {prompt.demonstration.longest for prompt in drawn.prompts} == {20}
    assert drawn.too_long == drawn.position - 3 > 0
    with pytest.raises(PostrainError, match=r"line 2 has 21 tokens .* \+ rollout.max_tokens = 20"):
        chats["small qwen"].task(rows, **limits, data__too_long="refuse")
