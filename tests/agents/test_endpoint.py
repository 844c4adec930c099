"""The chat endpoint, through the real OpenAI client."""

import asyncio
import json
import os
import socket

import httpx
import openai
import pytest

from tandem.rollout.agents.tools import schema_of
from tests.agents.scripts import call, multiply

TOOLS = [schema_of(multiply)]
THINKS_NOT = {"enable_thinking": False}
SCRIPT = ["<think>\nhm\n</think>\n\n" + call("multiply", '{"a":3,"b":4}'), "It is 12."]


def client_of(episode, kind=openai.AsyncOpenAI):
    return kind(base_url=episode.base_url, api_key=episode.api_key)


async def direct(episode):
    reply = await episode.chat(episode.messages, tools=[multiply])
    result = {
        "role": "tool",
        "name": "multiply",
        "content": str(multiply(**reply["tool_calls"][0]["function"]["arguments"])),
    }
    await episode.chat([*episode.messages, reply, result], tools=[multiply])


def answered(episode, message):
    (made,) = message.tool_calls
    result = str(multiply(**json.loads(made.function.arguments)))
    calls = [
        {"id": made.id, "type": "function", "function": {"name": "multiply", "arguments": made.function.arguments}}
    ]
    reply = {"role": "assistant", "content": None, "tool_calls": calls}  # without its reasoning
    return [*episode.messages, reply, {"role": "tool", "tool_call_id": made.id, "content": result}]


async def streams(episode):
    async with client_of(episode) as client:
        async with client.chat.completions.stream(model="any", messages=episode.messages, tools=TOOLS) as stream:
            (choice,) = (await stream.get_final_completion()).choices
        assert choice.finish_reason == "tool_calls"
        await client.chat.completions.create(model="any", messages=answered(episode, choice.message), tools=TOOLS)


async def blocks(episode):
    with client_of(episode, openai.OpenAI) as client:
        first = client.chat.completions.create(model="any", messages=episode.messages, tools=TOOLS, temperature=0)
        client.chat.completions.create(model="any", messages=answered(episode, first.choices[0].message), tools=TOOLS)


@pytest.mark.parametrize("agent", [streams, blocks])
def test_a_client_gets_the_tokens_of_a_direct_chat(stage_for, agent):
    stage = stage_for("qwen3")
    expected, found = (stage.run(SCRIPT, each)[0] for each in (direct, agent))
    assert (found.ids, found.spans, found.messages) == (expected.ids, expected.spans, expected.messages)
    assert len(found.rows) == 1 and '{"a":3,"b":4}' in stage.text(found, True)


def test_rewards_see_the_last_of_separate_chats(stage):
    def agent(episode):
        with client_of(episode, openai.OpenAI) as client:
            chat = [{"role": "system", "content": "Write a draft."}, *episode.messages]
            draft = client.chat.completions.create(model="any", messages=chat).choices[0].message.content
            client.chat.completions.create(model="any", messages=[{"role": "user", "content": f"Fix {draft}"}])

    sample, _ = stage.run(lambda context, _: "7" if "Fix" in context else "12", agent)
    assert sample.text == "7" and sample.prompt.content[-1]["content"] == "What is 3 times 4?"


def test_a_retry_gets_the_same_answer_and_a_repeat_a_new_one(stage):
    async def agent(episode):
        async with httpx.AsyncClient(base_url=episode.base_url, trust_env=False, timeout=120) as client:

            async def ask(retries="0", key=episode.api_key, **body):
                headers = {"Authorization": f"Bearer {key}", "x-stainless-retry-count": retries}
                return await client.post(
                    "/chat/completions", json={"messages": episode.messages} | body, headers=headers
                )

            first, retried, repeated = [(await ask(retries)).json() for retries in "010"]
            assert first == retried != repeated
            bad = [ask(key="other"), ask(messages=[]), ask(max_tokens=0), ask(response_format={"type": "json_object"})]
            bad += [ask(messages=[{"role": "user", "content": "x" * 2**22}]), ask(tools=[{}])]
            assert [reply.status_code for reply in await asyncio.gather(*bad)] == [401, 400, 400, 400, 413, 400]

    samples = stage.run(None, agent, rollout__max_new_tokens=6)
    assert [(len(sample.turns), bool(sample.failure)) for sample in samples] == [(2, False)] * 2
    assert stage.metrics["logprob_gap/max"] == 0.0


def test_each_field_is_honoured_or_refused_by_name(stage_for, caplog):
    stage = stage_for("qwen3")

    def agent(episode):
        with client_of(episode, openai.OpenAI) as client:

            def ask(text="Well?", **fields):
                return client.chat.completions.create(
                    model="any", messages=[{"role": "user", "content": text}], **fields
                )

            usual = ask(tools=TOOLS, temperature=0, user="me", logprobs=False)
            other = ask(tools=TOOLS, parallel_tool_calls=False, extra_body={"chat_template_kwargs": THINKS_NOT})
            assert [len(each.choices[0].message.tool_calls) for each in (usual, other)] == [2, 1]
            assert other.usage.prompt_tokens - usual.usage.prompt_tokens == len(stage.encode("<think>\n\n</think>\n\n"))
            refused = {"logprobs": True, "tool_choice": "required", "guided_regex": "a+", "enable_thinking": False}
            for name, value in refused.items():
                with pytest.raises(openai.BadRequestError, match=f"{name}: .*not supported"):
                    ask(extra_body={name: value})
            for length in (5000, 500_000):
                with pytest.raises(openai.BadRequestError, match="context of 4096 tokens"):
                    ask("x" * length)
            with pytest.raises(openai.NotFoundError, match="OpenAIChatCompletionsModel"):
                client.responses.create(model="any", input="Well?")
        return 1

    samples = stage.run([call("multiply", "{}") * 2], agent, rewards=[], generator__max_context_tokens=4096)
    assert [sample.reward for sample in samples] == [1, 1] and caplog.text.count("`temperature`") == 1


def test_a_client_reaches_its_episode_where_a_proxy_is_set(stage, monkeypatch):
    with socket.socket() as proxy:  # it refuses every connection
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("NO_PROXY", "example.org")
        assert len(stage.run(SCRIPT, blocks)[0].turns) == 2
    assert os.environ["no_proxy"].startswith("example.org,")
