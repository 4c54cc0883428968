"""Which of an agent's calls become one sequence, and which tokens are trained. The template is the oracle."""

import asyncio

import pytest

from postrain.samples import Completion
from tests.tasks.chat_forms import said
from tests.tasks.tool_forms import trained_tokens

GO = [said("user", "Go.")]
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Does.", "parameters": PARAMETERS}}]
GLM_CALL = "Hm.</think><tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"


async def ask(client, messages, **settings):
    return (await client.chat.completions.create(model="any", messages=messages, **settings)).choices[0].message


def spelled_out(model, text):
    """A turn in other tokens than the tokenizer would choose for its text."""
    ids = [token for character in text for token in model.oracle.encode(character, add_special_tokens=False)]
    assert ids != model.turn(text).ids[:-1]
    return Completion([*ids, model.stops[0]], [-float(token) for token in (*ids, model.stops[0])], "stop", 0)


def test_calls_that_extend_one_another_are_one_sequence_of_the_sampled_tokens(stage):
    model = stage.set_up("granite").model
    turns = [spelled_out(model, text) for text in ("<result>", "assistant", "user")]

    async def agent(client, row):
        messages = list(row["prompt"])
        for _ in turns:
            messages += [await ask(client, messages), said("user", "More.")]
        return 1

    episode = stage.one(agent, turns)
    (sequence,) = episode.sequences
    assert trained_tokens(sequence) == [token for turn in turns for token in turn.ids]
    assert sequence.prompt_ids + sequence.completion.ids == stage.script.contexts[-1] + turns[-1].ids
    history = [
        *GO,
        said("assistant", "<result>"),
        said("user", "More."),
        said("assistant", "assistant"),
        said("user", "More."),
    ]
    assert model.oracle.decode(stage.script.contexts[-1]) == model.oracle.decode(model.ids(history))
    assert episode.messages == [*history[1:], said("assistant", "user")]
    assert (episode.reward, episode.parts, episode.agent_prompt) == (1, {"agent": 1}, GO)


def test_a_rewritten_history_starts_a_sequence_in_which_earlier_turns_are_only_context(stage):
    model = stage.set_up("granite").model

    async def agent(client, row):
        first = await ask(client, GO)
        await ask(client, [*GO, said("assistant", first.content.upper()), said("user", "More.")])
        await ask(client, [said("system", "New."), *GO, first, said("user", "More.")])
        return 1

    episode = stage.one(agent, ["one", "two", "three"])
    assert [trained_tokens(each) for each in episode.sequences] == [model.turn(t).ids for t in ("one", "two", "three")]
    assert episode.sequences[1].prompt_ids == model.ids([*GO, said("assistant", "ONE"), said("user", "More.")])
    assert episode.counts["length/sequences"] == 3


def test_branches_train_their_common_turn_once_and_keep_its_sampled_tokens_as_context(stage):
    model = stage.set_up("granite").model
    trunk = spelled_out(model, "assistant")

    async def branch(client, messages, word):
        messages = [*messages, said("user", word)]
        await ask(client, [*messages, await ask(client, messages), said("user", word)])

    async def agent(client, row):
        messages = [*GO, await ask(client, GO)]
        await asyncio.gather(*(branch(client, messages, word) for word in ("left", "right")))
        return 1

    episode = stage.one(agent, lambda text: "L" if "left" in text else "R" if "right" in text else trunk)
    first, second = map(trained_tokens, episode.sequences)
    assert first[: len(trunk.ids)] == trunk.ids
    assert sorted([first[len(trunk.ids) :], second]) == [model.turn(text).ids * 2 for text in "LR"]
    assert all(
        context[: len(model.ids(GO)) + len(trunk.ids)] == model.ids(GO) + trunk.ids
        for context in stage.script.contexts[1:]
    )


@pytest.mark.parametrize(
    ("reply", "keeps", "switches", "sequences"),
    [
        (said("tool", "2", tool_call_id="x"), True, {}, 1),
        (said("tool", "2", tool_call_id="x"), False, {}, 2),
        (said("user", "Again."), True, {}, 2),
        (said("user", "Again."), True, {"clear_thinking": False}, 1),
    ],
)
def test_a_sequence_ends_where_the_agent_or_the_template_drops_the_reasoning(stage, reply, keeps, switches, sequences):
    model = stage.set_up().model
    turn = said(
        "assistant", "", tool_calls=[{"id": "x", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}]
    )

    async def agent(client, row):
        settings = {"tools": TOOLS, "extra_body": {"chat_template_kwargs": switches}}
        message = (await ask(client, GO, **settings)).model_dump()
        assert (message["content"], message["reasoning_content"]) == (None, "Hm.")
        echo = message if keeps else {key: message[key] for key in ("role", "content", "tool_calls")}
        await ask(client, [*GO, echo, reply], **settings)
        return 1

    episode = stage.one(agent, [GLM_CALL, "</think>Done."])
    shown = turn | {"reasoning_content": "Hm."} if keeps else turn
    assert stage.script.contexts[1] == model.ids([*GO, shown, reply], tools=TOOLS, **switches)
    assert len(episode.sequences) == sequences
    trained = [token for sequence in episode.sequences for token in trained_tokens(sequence)]
    assert trained == model.turn(GLM_CALL).ids + model.turn("</think>Done.").ids


def test_a_template_without_a_place_for_calls_still_shows_them_after_a_rewrite(stage):
    model = stage.set_up("granite").model
    written = '<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]'
    reply = said("tool", "<|end_of_text|>", tool_call_id="x")

    async def agent(client, row):
        message = await ask(client, GO, tools=TOOLS)
        await ask(
            client, [said("developer", "Be brief."), said("user", "Go.", name="ann"), message, reply], tools=TOOLS
        )
        return 1

    stage.one(agent, [written, "Done."])
    wanted = model.ids([said("system", "Be brief."), *GO, said("assistant", written), reply], tools=TOOLS)
    assert model.oracle.decode(stage.script.contexts[1]) == model.oracle.decode(wanted)
    assert stage.script.contexts[1].count(model.stops[0]) == wanted.count(model.stops[0]) - 1


def test_a_truncated_turn_goes_on_with_the_templates_end_which_is_not_trained(stage):
    model = stage.set_up("granite").model

    async def agent(client, row):
        response = await client.chat.completions.create(model="any", messages=GO, max_tokens=3)
        assert response.choices[0].finish_reason == "length"
        await ask(client, [*GO, response.choices[0].message, said("user", "More.")])
        return 1

    episode = stage.one(agent, ["123456", "7"])
    assert stage.script.contexts[1] == model.ids([*GO, said("assistant", "123"), said("user", "More.")])
    assert trained_tokens(*episode.sequences) == model.turn("1237").ids
    assert episode.completion.finish_reason == "stop"


@pytest.mark.parametrize("digits", [3, 62, 200])
def test_a_stop_text_ends_the_turn_on_the_token_that_completes_it(stage, digits):
    model = stage.set_up("granite").model
    text = "1" * digits + "789" + "2" * 600

    async def agent(client, row):
        response = await client.chat.completions.create(model="any", messages=GO, stop=["never", "789"])
        (choice,) = response.choices
        assert (choice.message.content, choice.finish_reason) == ("1" * digits, "stop")
        await ask(client, [*GO, choice.message, said("user", "More.")])
        return 1

    def go_on(context):
        return "3" if "More." in context else text.removeprefix(context.rpartition("<|end_of_role|>")[2])

    first, second = stage.one(agent, go_on).sequences
    assert trained_tokens(first) == model.turn(text).ids[: digits + 3]
    assert second.prompt_ids == model.ids([*GO, said("assistant", "1" * digits), said("user", "More.")])
    assert sum(decoding.max_tokens for _, decoding in stage.script.requests[:-1]) <= max(64, 2 * (digits + 3))


def test_each_of_several_choices_is_trained_and_can_be_continued(stage):
    model = stage.set_up("granite").model

    async def agent(client, row):
        response = await client.chat.completions.create(model="any", messages=GO, n=2)
        await ask(client, [*GO, response.choices[1].message, said("user", "More.")])
        return 1

    episode = stage.one(agent, ["1", "2", "3"])
    assert list(map(trained_tokens, episode.sequences)) == [
        model.turn("1").ids,
        model.turn("2").ids + model.turn("3").ids,
    ]
    assert len({request.seed for request, _ in stage.script.requests}) == 3


def test_answers_that_differ_only_in_their_reasoning_are_told_apart(stage):
    model = stage.set_up().model
    longer = GLM_CALL.replace("Hm.", "Hm. Yes.")
    reply = said("tool", "2", tool_call_id="x")

    async def agent(client, row):
        response = await client.chat.completions.create(model="any", messages=GO, tools=TOOLS, n=2)
        await ask(client, [*GO, response.choices[1].message, reply], tools=TOOLS)
        await ask(
            client,
            [*GO, response.choices[0].message.model_dump() | {"reasoning_content": "Hm. No."}, reply],
            tools=TOOLS,
        )
        return 1

    episode = stage.one(agent, [GLM_CALL, longer, "</think>1", "</think>2"])
    assert trained_tokens(episode.sequences[1]) == model.turn(longer).ids + model.turn("</think>1").ids
    assert "Hm. No.</think>" in model.oracle.decode(episode.sequences[2].prompt_ids)


def test_granite_is_shown_a_call_that_the_agent_has_made_up_and_one_with_odd_arguments(stage):
    model = stage.set_up("granite").model
    example = said("assistant", None, tool_calls=[{"id": "x", "function": {"name": "f", "arguments": '{"a": 1}'}}])
    start = [*GO, example, said("tool", "2"), *GO]

    async def agent(client, row):
        await ask(client, [*start, await ask(client, start, tools=TOOLS), said("tool", "3")], tools=TOOLS)
        return 1

    (sequence,) = stage.one(agent, ['<|tool_call|>[{"name": "f", "arguments": ""}]', "Done."]).sequences
    assert '<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]' in model.oracle.decode(sequence.prompt_ids)
