"""What a row gives the chat template takes effect, or is refused by name."""

import base64
import csv
import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from postrain.errors import PostrainError
from postrain.tasks.data.rows import read_prompt
from postrain.tasks.data.sources import open_source
from tests.support.models import make_config
from tests.tasks.chat_forms import DEEPSEEK, FORMS, GLM, GRANITE, KIMI, QWEN, Chat, said

ASK = [said("user", "How warm is it?")]
DOCUMENTS = [{"title": "Weather", "text": "It is 20 degrees."}]


def tool(name, parameter):
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": parameters}}


def call(arguments):
    return {"type": "function", "function": {"name": "weather", "arguments": arguments}}


TOOLS = [tool("weather", "city")]


@pytest.fixture
def chat(tmp_path):
    return lambda form: Chat(tmp_path, form)


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return path


@pytest.mark.parametrize(
    ("form", "columns", "arguments"),
    [
        (GLM, {"tools": TOOLS}, {"tools": TOOLS}),
        (QWEN, {"tools": json.dumps(TOOLS)}, {"tools": TOOLS}),
        (KIMI, {"tools": [json.dumps(TOOLS[0])]}, {"tools": TOOLS}),
        (GLM, {"Tools": TOOLS}, {"tools": TOOLS}),
        (GRANITE, {"documents": DOCUMENTS}, {"documents": DOCUMENTS}),
        (GLM, {"enable_thinking": False}, {"enable_thinking": False}),
        (GLM, {"enable_thinking": "FALSE"}, {"enable_thinking": False}),
        (DEEPSEEK, {"chat_template_kwargs": {"thinking": True, "other": None}}, {"thinking": True}),
        (QWEN, {"chat_template_kwargs": '{"enable_thinking": false}'}, {"enable_thinking": False}),
    ],
)
def test_a_rows_template_inputs_reach_the_prompt(chat, form, columns, arguments):
    model = chat(form)
    (prompt,) = model.prompts([{"messages": ASK, **columns}])
    assert prompt.ids == model.ids(ASK, **arguments) != model.ids(ASK)
    assert prompt.columns == columns


def test_a_rows_switch_comes_before_the_runs(chat):
    model = chat(GLM)
    rows = [{"messages": ASK, "enable_thinking": True}, {"messages": ASK}]
    first, second = model.prompts(rows, data__template_args={"enable_thinking": False})
    assert (first.ids, second.ids) == (model.ids(ASK), model.ids(ASK, enable_thinking=False))


def test_parquets_padding_is_no_part_of_tools_calls_or_switches(chat, tmp_path):
    model = chat(GLM)
    rows = [
        {
            "messages": [*ASK, said("assistant", "", tool_calls=[call({name: "x"})]), said("tool", "20")],
            "tools": [tool("weather", name)],
            "chat_template_kwargs": switches,
        }
        for name, switches in (("city", {"enable_thinking": False}), ("zone", {"reasoning_effort": "high"}))
    ]
    prompts = model.prompts(write(tmp_path / "rows.parquet", rows), 2)
    want = [model.ids(row["messages"], tools=row["tools"], **row["chat_template_kwargs"]) for row in rows]
    assert [prompt.ids for prompt in prompts] == want


@pytest.mark.parametrize(
    "columns",
    [
        {"tools": ["saw", "hammer"]},
        {"tools": "a saw"},
        {"tools": [{"name": "saw", "price": 3}]},
        {"tools": [{"name": "w"}]},
        {"tools": "{'name': 'w', 'description': 'd'}"},
        {"documents": [{"title": "Weather", "content": "It is 20 degrees."}]},
        {"Enable_Thinking": "no"},
        {"image": "https://example.org/picture/7"},
        {"documents": ["a.txt"]},
        {"documents": 3},
        {"image": "python:3.12"},
    ],
)
def test_a_column_that_only_shares_a_name_stays_a_column_and_gets_one_notice(chat, columns):
    model = chat(GRANITE)
    (prompt,) = model.prompts([{"messages": ASK, **columns}])
    assert (prompt.ids, prompt.columns) == (model.ids(ASK), columns)
    (name,) = map(str.lower, columns)
    rows = [{"messages": ASK, **columns}] * 2
    (notice,) = model.task(rows).notices
    assert f"does not see the column {name}" in notice
    assert f"+data.template_args.{name}=null" in notice
    assert not model.task(rows, data__template_args={name: None}).notices


def test_a_template_that_would_take_its_tools_from_the_models_own_code_gets_a_notice(chat):
    form = replace(KIMI, template=KIMI.template.replace("(tools | tojson)", "(tools_ts_str or tools | tojson)"))
    (notice,) = chat(form).task([{"messages": ASK, "tools": TOOLS}]).notices
    assert "TypeScript" in notice
    row = {"messages": ASK, "tools": TOOLS, "chat_template_kwargs": {"tools_ts_str": "type weather = (city) => any"}}
    assert not chat(form).task([row]).notices


def test_an_empty_column_gets_no_notice(chat):
    model = chat(GRANITE)
    row = {"messages": ASK, "tools": "[]", "images": [], "documents": float("nan"), "chat_template_kwargs": None}
    assert model.prompts([row])[0].ids == model.ids(ASK)
    assert not model.task([row]).notices


@pytest.mark.parametrize(
    ("form", "columns", "message"),
    [
        (DEEPSEEK, {"tools": TOOLS}, "line 1 has tools, which the model's chat template leaves out"),
        (GLM, {"tools": str(TOOLS)}, "the column tools is not valid JSON"),
        (GLM, {"images": [{"bytes": None, "path": "cat"}]}, "has the column images"),
        (GLM, {"image": "cat.PNG"}, "has the column image,"),
        (GLM, {"image": "https://example.org/a.png?x=1"}, "has the column image,"),
        (GLM, {"image": base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(30)).decode()}, "has the column image,"),
        (GLM, {"images": [base64.b64encode(b"\xff\xd8\xff\xe0" + bytes(30)).decode()]}, "has the column images"),
        (GLM, {"videos": ["clip.mp4"]}, "has the column videos"),
        (GRANITE, {"enable_thinking": False}, "line 1 has enable_thinking, which the model's chat template does not"),
        (GLM, {"chat_template_kwargs": {"thinking": False}}, "line 1 has thinking.*Did you mean enable_thinking"),
        (GLM, {"chat_template_kwargs": {"continue_final_message": True}}, "has continue_final_message"),
    ],
)
def test_a_column_that_cannot_take_effect_is_refused_and_the_advice_works(chat, form, columns, message):
    model = chat(form)
    rows = [{"messages": ASK, **columns}]
    with pytest.raises(PostrainError, match=message):
        model.prompts(rows)
    (prompt,) = model.prompts(rows, data__template_args=dict.fromkeys(columns))
    assert prompt.ids == model.ids(ASK)


def test_tools_that_a_system_message_describes_need_no_place_in_the_template(chat):
    model = chat(DEEPSEEK)
    messages = [said("system", "You can call weather(city)."), *ASK]
    assert model.prompts([{"messages": messages, "tools": TOOLS}])[0].ids == model.ids(messages)


@pytest.mark.parametrize(
    ("row", "settings", "notice"),
    [
        ({"prompt": "How warm?", "tools": TOOLS}, {}, "does not see the row's tools"),
        ({"messages": ASK, "documents": DOCUMENTS}, {}, "does not see the column documents"),
        ({"question": "How warm?", "system": "Be brief."}, {}, "does not see the column system"),
        ({"prompt": '[{"role": "cook", "content": "a"}]'}, {}, "is read as text"),
        ({"messages": [said("system", "Mine."), *ASK]}, {"data__system_prompt": "Ours."}, "system_prompt is not used"),
    ],
)
def test_input_that_trl_would_not_show_either_gets_a_notice(chat, row, settings, notice):
    (found,) = chat(GLM).task([row, row], **settings).notices
    assert "rows.jsonl, line" in found
    assert notice in found


FIRST_SYSTEM_ONLY = replace(
    GRANITE, template=GRANITE.template.replace("in messages", "in messages if m.role != 'system' or m == messages[0]")
)
NO_SYSTEM = replace(GRANITE, template=GRANITE.template.replace("in messages", "in messages if m.role != 'system'"))


@pytest.mark.parametrize(
    ("form", "messages", "lost"),
    [
        (GLM, [said("developer", "Be brief."), *ASK], "message 1 of the prompt, whose role is developer"),
        (QWEN, [said("developer", "How warm is it?"), *ASK], "message 1 of the prompt, whose role is developer"),
        (KIMI, [said("developer", "Be brief."), *ASK], "the role of message 1"),
        (FIRST_SYSTEM_ONLY, [said("system", "A"), said("system", "B"), *ASK], "message 2 of the prompt"),
        (GLM, [said("user", "Hello.", name="Ada")], "the name of message 1"),
        (GRANITE, [*ASK, said("assistant", "", tool_calls=[call({})]), said("tool", "20")], "the tool_calls of"),
        (GRANITE, [*ASK, said("assistant", "20", reasoning_content="Hm."), *ASK], "the reasoning_content of"),
        (GLM, [said("user", "What is this?", images=["cat.png"])], "the images of message 1"),
    ],
)
def test_a_message_or_field_that_the_template_leaves_out_is_refused(chat, form, messages, lost):
    with pytest.raises(PostrainError, match=f"line 2: the model's chat template leaves out {lost}"):
        chat(form).task([{"messages": ASK}, {"messages": messages}])


def test_a_system_prompt_that_the_template_leaves_out_is_refused(chat):
    with pytest.raises(PostrainError, match=r"whose role is system.*data\.system_prompt"):
        chat(NO_SYSTEM).task([{"prompt": "How warm?"}], data__system_prompt="Be brief.")


@pytest.mark.parametrize(
    ("form", "messages"),
    [
        (GRANITE, [said("developer", "Be brief."), *ASK]),
        (DEEPSEEK, [said("system", "A"), *ASK, said("system", "B")]),
        (KIMI, [said("user", "Hello.", name="Ada")]),
        (GLM, [*ASK, said("assistant", "20", reasoning_content="Cleared on purpose."), *ASK]),
        (
            GLM,
            [*ASK, said("assistant", "", reasoning="A", thinking="A"), said("tool", "20", name="f", tool_call_id="1")],
        ),
        (QWEN, [said("user", "Hello.", timestamp="noon", language="en")]),
    ],
)
def test_what_the_template_reads_and_a_messages_notes_are_accepted(chat, form, messages):
    model = chat(form)
    assert model.prompts([{"messages": messages}])[0].ids == model.ids(messages)


@pytest.mark.parametrize(
    ("form", "arguments", "message"),
    [
        (GLM, {"thinking": False}, "has thinking, which the model's chat template does not use. Did you mean enable_"),
        (DEEPSEEK, {"enable_thinking": True}, "Did you mean thinking"),
        (GLM, {"enable_thinking": "no"}, "enable_thinking='no', which changes nothing"),
        (GLM, {"reasoning_effort": "low"}, "reasoning_effort='low', which changes nothing"),
        (GLM, {"role": "user"}, "has role, which the model's chat template does not use"),
        (GLM, {"add_generation_prompt": False}, "has add_generation_prompt"),
        (DEEPSEEK, {"tools": TOOLS}, "has tools"),
    ],
)
def test_a_switch_without_effect_is_refused(chat, form, arguments, message):
    with pytest.raises(PostrainError, match=message):
        chat(form).task([{"messages": ASK}], data__template_args=arguments)


@pytest.mark.parametrize(
    "arguments", [{"enable_thinking": True}, {"clear_thinking": False}, {"reasoning_effort": "high"}, {"tools": TOOLS}]
)
def test_a_switch_may_be_at_its_default_or_act_only_on_later_turns(chat, arguments):
    model = chat(GLM)
    assert model.prompts([{"messages": ASK}], data__template_args=arguments)[0].ids == model.ids(ASK, **arguments)


def test_a_refusal_lists_the_switches_and_suggests_none_that_means_something_else(chat):
    template = GLM.template.replace("== 'high'", "in ['low', 'high']").replace("enable_thinking is false", "false")
    with pytest.raises(PostrainError, match=r"does not use\. Its switches are: clear_thinking, reasoning_effort\."):
        chat(replace(GLM, template=template)).task([{"messages": ASK}], data__template_args={"thinking": False})


def test_rows_of_one_form_are_rendered_once_each(chat, monkeypatch):
    model = chat(GLM)
    task = model.task([{"question": f"{i} + 1?", "enable_thinking": False} for i in range(50)])
    rendered = []
    render = type(model.oracle).apply_chat_template
    monkeypatch.setattr(
        type(model.oracle), "apply_chat_template", lambda *a, **k: rendered.append(1) or render(*a, **k)
    )
    task.prompts.draw(0, 50)
    assert len(rendered) == 50


TALK = [said("system", "Be brief."), said("user", "Hello."), said("assistant", "Hi."), *ASK]
SHAREGPT = [
    {"from": who, "value": m["content"]} for who, m in zip(("system", "human", "gpt", "human"), TALK, strict=True)
]


def parts(message):
    return message | {"content": [{"type": "text", "text": text} for text in message["content"].partition(" ")]}


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": SHAREGPT},
        {"conversations": SHAREGPT[1:], "system": "Be brief."},
        {"prompt": SHAREGPT},
        {"messages": list(map(parts, TALK))},
        {"messages": json.dumps(TALK)},
    ],
)
def test_each_spelling_of_a_conversation_gives_the_same_prompt(chat, row):
    model = chat(QWEN)
    (prompt,) = model.prompts([row])
    assert (prompt.content, prompt.ids) == (TALK, model.ids(TALK))


@pytest.mark.parametrize("name", ["rows.parquet", "rows.csv"])
@pytest.mark.parametrize("messages", [TALK, SHAREGPT])
def test_messages_may_be_json_text(chat, tmp_path, name, messages):
    model = chat(QWEN)
    path = write(tmp_path / name, [{"prompt": json.dumps(messages), "tools": json.dumps(TOOLS)}])
    assert model.prompts(path, 1)[0].ids == model.ids(TALK, tools=TOOLS)


@pytest.mark.parametrize(
    "text",
    [
        '[{"role": "cook"}]',
        '[{"role": "user", "content": "a"}] What is wrong here?',
        "[{'from': 'Oslo', 'value': 3}] is a list. Sum the values of [1]",
        "[{'role': 'user', 'content': ']'}] isn't equal to [{'a': 1}]",
        '[{"from": "Oslo", "value": 3}]',
    ],
)
def test_a_prompt_that_only_quotes_json_stays_text(chat, tmp_path, text):
    model = chat(QWEN)
    assert model.prompts([{"prompt": text}])[0].content == text
    assert model.prompts(write(tmp_path / "rows.csv", [{"prompt": text}]), 1)[0].content == text


@pytest.mark.parametrize("text", [str(TALK), str(SHAREGPT), str(TALK).replace("}, {", "}\n {"), json.dumps(TALK)[:-9]])
def test_messages_in_broken_json_are_refused(chat, text):
    with pytest.raises(PostrainError, match=r"not valid JSON.*json\.dumps.*If it is meant as text"):
        chat(QWEN).task([{"prompt": text}])


@pytest.mark.parametrize("stored", [{"city": "Oslo"}, '{"city": "Oslo"}'])
@pytest.mark.parametrize(("form", "read"), [(GLM, {"city": "Oslo"}), (DEEPSEEK, '{"city": "Oslo"}')])
def test_a_tool_call_needs_no_content_and_may_have_its_arguments_in_either_form(chat, form, read, stored):
    model = chat(form)
    (prompt,) = model.prompts(
        [{"messages": [*ASK, said("assistant", None, tool_calls=[call(stored)]), said("tool", "2")]}]
    )
    assert prompt.ids == model.ids([*ASK, said("assistant", "", tool_calls=[call(read)]), said("tool", "2")])


def test_an_image_among_a_messages_parts_is_refused(chat):
    content = [{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": "cat.png"}}]
    with pytest.raises(PostrainError, match="message 1 has a part of the type 'image_url'"):
        chat(GLM).task([{"messages": [said("user", content)]}])


def test_the_problem_is_the_prompt_where_the_messages_hold_its_solution(chat):
    model = chat(QWEN)
    row = {"problem": ASK[0]["content"], "answer": "20", "messages": [*ASK, said("assistant", "It is 20.")]}
    (prompt,) = model.prompts([row])
    assert (prompt.ids, prompt.answer) == (model.ids(ASK), "20")
    with pytest.raises(PostrainError, match="ends with the assistant's message"):
        model.task([row], data__prompt_column="messages")


@pytest.mark.parametrize("unrelated", ["some/judge", {"style": "model"}, None])
def test_an_unrelated_reward_model_does_not_hide_the_answer(chat, unrelated):
    assert chat(QWEN).prompts([{"prompt": "a", "answer": 4, "reward_model": unrelated}])[0].answer == 4


def test_a_row_of_verls_without_a_ground_truth_does_not_fall_back_to_another_column(chat):
    rows = [{"prompt": "a", "answer": 4}, {"prompt": "b", "answer": 4, "reward_model": {"ground_truth": 5}}]
    assert [prompt.answer for prompt in chat(QWEN).prompts(rows)] == [None, 5]


def test_nan_is_no_answer(chat):
    with pytest.raises(PostrainError, match="line 1 has no answer"):
        chat(QWEN).task([{"prompt": "a", "answer": float("nan")}], reward__fn="exact_match", reward__workers=1)


@pytest.mark.parametrize("column", ["prompt", "question"])
def test_a_huge_row_is_too_long_without_being_tokenized_whole_and_a_long_one_that_fits_is_kept(chat, column):
    model = chat(QWEN)
    rule = ("-" * 512 + "a") * 400  # 200 kB in 800 tokens
    task = model.task([{column: rule}])
    (path := model.folder / "huge.jsonl").write_text(json.dumps({column: rule + "a b " * 100_000}))
    config = make_config(rollout__max_prompt_tokens=1000)
    huge = read_prompt(open_source(str(path), config.data, held_out=False), 0, config, task.tokenizer)
    assert 1000 < len(huge.ids) < 100_000
    want = model.oracle.encode(rule) if column == "prompt" else model.ids([said("user", rule)])
    assert task.prompts.draw(0, 1).prompts[0].ids == want


@pytest.mark.parametrize(
    ("form", "arguments", "opened"),
    [
        ("glm", {}, True),
        ("glm", {"enable_thinking": False}, False),
        ("deepseek", {"thinking": True}, True),
        ("deepseek", {}, False),
        ("qwen", {}, False),
    ],
)
def test_an_episode_says_whether_the_template_opened_its_reasoning(chat, form, arguments, opened):
    model = chat(FORMS[form])
    task = model.task([{"question": "Write <think>"}], data__template_args=arguments)
    episode = task.single_turn(task.prompts.draw(0, 1).prompts[0], model.turn("Hm.</think>20"))
    assert episode.starts_in_reasoning == opened
    assert episode.text == "Hm.</think>20"
