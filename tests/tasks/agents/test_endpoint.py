"""The endpoint as clients see it, and what an agent's faults cost."""

import asyncio
import json
import socket
import subprocess
import sys
import threading
import time
from urllib.parse import urlsplit

import httpx
import openai
import psutil
import pytest
from openai.types.chat import ChatCompletion

from benchmarks.judge_server import JudgeServer, by_length
from postrain.errors import PostrainError
from tests.support.tasks import score
from tests.tasks.agents.test_transcript import GLM_CALL, GO, TOOLS, ask
from tests.tasks.chat_forms import said
from tests.tasks.tool_forms import trained_tokens


def post(client, body, path="chat/completions"):
    content = body if isinstance(body, bytes) else json.dumps({"model": "any", "messages": GO} | body)
    headers = {"Authorization": f"Bearer {client.api_key}"}
    return httpx.post(f"{client.base_url}{path}", content=content, headers=headers, trust_env=False)


def test_a_response_has_openais_form_and_its_stream_adds_up_to_the_same(stage):
    model = stage.set_up().model
    text = GLM_CALL + "<tool_call>f<arg_key>a</arg_key><arg_value>2</arg_value></tool_call>"

    async def agent(client, row):
        whole = ChatCompletion.model_validate(post(client, {"tools": TOOLS, "logprobs": True}).json())
        settings = {"model": "any", "messages": GO, "tools": TOOLS, "stream_options": {"include_usage": True}}
        async with client.chat.completions.stream(**settings) as stream:
            streamed = await stream.get_final_completion()
        for response in (whole, streamed):
            (choice,) = response.choices
            calls = [(each.function.name, each.function.arguments) for each in choice.message.tool_calls]
            assert calls == [("f", '{"a": 1}'), ("f", '{"a": 2}')]
            assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Hm.")
            assert response.usage.prompt_tokens == len(model.ids(GO, tools=TOOLS))
            assert response.usage.completion_tokens == len(model.turn(text).ids)
        assert len({each.id for response in (whole, streamed) for each in response.choices[0].message.tool_calls}) == 4
        assert [each.logprob for each in whole.choices[0].logprobs.content] == model.turn(text).logprobs
        assert len((await ask(client, GO, tools=TOOLS, parallel_tool_calls=False)).tool_calls) == 1
        assert (await ask(client, GO, tools=TOOLS, tool_choice="none")).tool_calls is None
        assert len((await client.models.list()).data) == 1
        return 1

    stage.one(agent, lambda _: text)


def test_the_runs_own_sampling_overrides_the_agents_and_says_so_once(stage, capsys):
    async def agent(client, row):
        await ask(client, GO, temperature=0, top_p=0.1, seed=1, presence_penalty=1, frequency_penalty=0, user="me")
        return 1

    stage.set_up().play(agent, lambda _: "</think>1", 3)
    assert {(decoding.temperature, decoding.top_p) for _, decoding in stage.script.requests} == {(0.7, 0.9)}
    assert len({request.seed for request, _ in stage.script.requests}) == 3
    named = [line.split()[3] for line in capsys.readouterr().out.splitlines()]
    assert sorted(named) == ["presence_penalty=1.", "seed=1.", "temperature=0.", "top_p=0.1."]


REFUSED = [
    ({"logit_bias": {"5": 100}}, 400, "unsupported_parameter"),
    ({"response_format": {"type": "json_object"}}, 400, "unsupported_parameter"),
    ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, 400, "unsupported_parameter"),
    ({"top_logprobs": 5}, 400, "unsupported_parameter"),
    ({"best_of": 2}, 400, "unsupported_parameter"),
    ({"max_tokens": 0}, 400, "invalid_value"),
    ({"tools": [{"type": "web_search"}]}, 400, "invalid_value"),
    ({"messages": []}, 400, "invalid_value"),
    ({"messages": [said("user", [{"type": "image_url", "image_url": {"url": "x"}}])]}, 400, "invalid_value"),
    ({"messages": [said("assistant", "", tool_calls=[{}]), *GO]}, 400, "invalid_value"),
    ({"messages": [said("user", "a\ud800")]}, 400, "invalid_value"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "invalid_value"),
    (b"[1, 2", 400, "invalid_value"),
    (b"[" * 100_000, 400, "invalid_value"),
    ({"n": 9}, 400, "max_turns_exceeded"),
    ({"messages": [said("user", "1" * 4000)]}, 400, "context_length_exceeded"),
    ({"messages": [said("user", "1" * 3_000_000)]}, 413, "request_too_large"),
]


def test_a_wrong_request_gets_openais_form_of_error_and_the_episode_goes_on(stage):
    answers = []

    async def agent(client, row):
        answers.extend(post(client, body) for body, _, _ in REFUSED)
        answers.append(post(client, {}, "responses"))
        await ask(client, GO)
        return 1

    episode = stage.set_up().one(agent, ["</think>1"])
    found = [(answer.status_code, answer.json()["error"]["code"]) for answer in answers]
    assert found == [(status, code) for _, status, code in REFUSED] + [(404, "unknown_url")]
    assert all(answer.json()["error"].keys() == {"message", "type", "param", "code"} for answer in answers)
    assert (episode.text, episode.completion.finish_reason) == ("1", "stop")


def test_an_answer_never_outgrows_the_context(stage):
    async def agent(client, row):
        await ask(client, [said("user", "1" * 3500)], max_tokens=10_000)
        return 1

    (sequence,) = stage.set_up().one(agent, ["2" * 2000]).sequences
    assert len(sequence.prompt_ids + sequence.completion.ids) == stage.task.config.rollout.max_length


def test_it_listens_on_loopback_and_each_key_ends_with_its_episode(stage):
    clients = []

    async def agent(client, row):
        clients.append(client)
        await ask(client, GO)
        return 1

    stage.set_up().play(agent, lambda _: "</think>1", 3)
    assert len({client.api_key for client in clients}) == 3
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=clients[0].base_url, api_key=clients[0].api_key).chat.completions.create(
            model="any", messages=GO
        )
    assert httpx.get(f"{clients[0].base_url}models", trust_env=False).status_code == 401

    def listening():
        sockets = [each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
        return [address.ip for address in sockets if address.port == clients[0].base_url.port]

    assert listening() == ["127.0.0.1"]
    stage.task.close()
    assert not listening()


def test_another_address_is_used_if_it_is_free_and_refused_if_not(stage):
    with socket.create_server(("127.0.0.2", 0)) as taken:
        address = {"env__host": "127.0.0.2", "env__port": taken.getsockname()[1]}
        with pytest.raises(PostrainError, match=r"Cannot listen on env\.host=127\.0\.0\.2 .* in use"):
            stage.set_up(**address)

    async def agent(client, row):
        assert urlsplit(str(client.base_url)).netloc == f"127.0.0.2:{address['env__port']}"
        await ask(client, GO)
        return 1

    stage.set_up(**address).one(agent, ["</think>1"])


CHILD = """
import json, sys, urllib.request
body = json.dumps({"messages": [{"role": "user", "content": "Go."}]}).encode()
request = urllib.request.Request(sys.argv[1] + "chat/completions", body, {"Authorization": "Bearer " + sys.argv[2]})
print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"])
"""


def test_a_plain_function_can_hand_the_url_and_key_to_a_child_process(stage):
    def agent(client, row):
        return float(subprocess.check_output([sys.executable, "-c", CHILD, str(client.base_url), client.api_key]))

    assert stage.set_up().one(agent, ["</think>7"]).reward == 7


@pytest.mark.parametrize("streams", [False, True])
def test_an_agent_from_pydantic_ai_needs_only_the_url_and_the_key(stage, streams):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def f(a: int) -> int:
        """Adds 41."""
        return a + 41

    async def agent(client, row):
        provider = OpenAIProvider(base_url=str(client.base_url), api_key=client.api_key)
        helper = Agent(OpenAIChatModel("policy", provider=provider), instructions="Be brief.", tools=[f])
        if not streams:
            return float((await helper.run("Go.")).output)
        async with helper.run_stream("Go.") as result:
            return float(await result.get_output())

    model = stage.set_up().model
    episode = stage.one(agent, [GLM_CALL, "So.</think>42"])
    assert (episode.reward, episode.messages[1]["content"]) == (42, "42")
    assert trained_tokens(*episode.sequences) == model.turn(GLM_CALL).ids + model.turn("So.</think>42").ids


def test_an_agent_that_hangs_blocks_or_raises_costs_its_own_episode_alone(stage, capsys):
    faults = iter(["sleep", "block", "raise", "exit", "cancel", "text", "nan", "silent", "refusals"])
    cleaned_up = threading.Event()
    release = threading.Event()

    async def agent(client, row):
        fault = next(faults, None)
        if fault == "silent":
            return 1
        await ask(client, GO)
        if fault == "sleep":
            try:
                await asyncio.sleep(1000)
            finally:
                cleaned_up.set()
        if fault == "block":
            release.wait(60)
        while fault == "refusals":
            await asyncio.gather(ask(client, []), asyncio.sleep(0.1), return_exceptions=True)
        if error := {
            "raise": ValueError(client.api_key),
            "exit": SystemExit(2),
            "cancel": asyncio.CancelledError(),
        }.get(fault):
            raise error
        return {"text": "Done.", "nan": float("nan")}.get(fault, 1)

    episodes = stage.set_up(env__timeout_s=4).play(agent, lambda _: "</think>1", 12)
    release.set()
    assert cleaned_up.wait(30)
    failures = "\n".join(episode.failure for episode in episodes if episode.failure)
    assert [episode.reward for episode in episodes if not episode.failure] == [1] * 3
    assert failures.count("did not end or call the model within env.timeout_s=4") == 3
    assert failures.count("must return a finite number or None") == 2
    for part in ("ValueError: <hidden>", "SystemExit: 2", "CancelledError", "got no answer from its client"):
        assert part in failures
    assert capsys.readouterr().out.count("An episode has failed") == 1


def test_waiting_for_the_model_is_no_hang_and_an_answer_that_nobody_waits_for_is_not_trained(stage):
    def slowly(text):
        time.sleep(1.5)
        return "</think>late" if "impatient" in text else "</think>1"

    async def agent(client, row):
        with pytest.raises(openai.APITimeoutError):
            await ask(client.with_options(timeout=0.5, max_retries=0), [said("user", "impatient")])
        await ask(client, GO)
        return 1

    episode = stage.set_up(env__timeout_s=2).one(agent, slowly)
    assert (len(stage.script.contexts), len(episode.sequences), episode.text) == (2, 1, "1")


async def endless(client, row):
    messages = list(GO)
    while True:
        messages += [await ask(client, messages), said("user", "More.")]


def test_an_agent_that_a_limit_ends_is_scored_as_truncated(stage):
    stage.set_up("granite", env__max_turns=3, reward__fn="exact_match")
    (episode,) = score(stage.task, stage.play(endless, lambda _: "42"), 1)
    assert (episode.reward, episode.completion.finish_reason, len(episode.messages)) == (1, "length", 5)
    (episode,) = stage.set_up("granite", env__max_turns=3).play(endless, lambda _: "42")
    assert "env.max_turns=3" in episode.failure
    assert "catch that and return a reward" in episode.failure


def test_a_judge_sees_what_the_agent_asked_and_not_the_rows_prompt(stage):
    async def agent(client, row):
        await ask(client, [said("user", "Another question.")])

    with JudgeServer(by_length) as server:
        stage.set_up(reward__fn="judge", judge__url=server.url, judge__model="any", judge__rubric="Any.")
        (episode,) = score(stage.task, stage.play(agent, ["Hm.</think>123"]), 1)
    shown = json.loads(server.requests[-1][1]["messages"][1]["content"])["conversation"]
    assert (shown, episode.reward) == ([said("user", "Another question."), said("assistant", "123")], 0.3)


def test_the_agent_gets_a_copy_of_the_whole_row(stage):
    seen = []

    async def agent(client, row):
        seen.append(json.dumps(row, sort_keys=True))
        row["tags"].append("changed")
        await ask(client, GO)
        return 1

    stage.set_up(rows=[{"question": "Why?", "solution": "So.", "tags": []}]).play(agent, lambda _: "</think>1", 2)
    row = {"question": "Why?", "prompt": [said("user", "Why?")], "solution": "So.", "answer": "So.", "tags": []}
    assert list(map(json.loads, seen)) == [row, row]


def test_a_function_with_other_parameters_is_refused(stage):
    (stage.folder / "other.py").write_text("async def agent(question): pass")
    with pytest.raises(PostrainError, match=r"must take two arguments, as in agent\(client, row\)"):
        stage.set_up(env__agent=f"{stage.folder}/other.py:agent")
