"""A request whose history was encoded earlier in the run has the same bytes as a fresh one."""

import json
import random
import re
from itertools import count

import pytest
from agentloop_anthropic.testing import messages_reply
from agentloop_openai.testing import chat_reply, responses_reply

from agentloop import Agent, Compaction, Settings, Transcript, build_client, hookimpl
from agentloop.testing import call
from agentloop.transcript import HostedToolPart, Message, TextPart, ToolCallPart

APIS = {
    "chat": (
        chat_reply,
        {"LLM_PROVIDER": "openai", "OPENAI_API": "completions", "OPENAI_MODEL": "gpt-5.4"},
    ),
    "responses": (responses_reply, {"LLM_PROVIDER": "openai"}),
    "messages": (messages_reply, {"LLM_PROVIDER": "anthropic"}),
}


def settings_for(api, server):
    env = APIS[api][1] | {"OPENAI_BASE_URL": f"{server.url}/v1", "ANTHROPIC_BASE_URL": server.url}
    return Settings.from_env(env | {"OPENAI_API_KEY": "key", "ANTHROPIC_API_KEY": "key"})


def read(n: int) -> str:
    return f"secret page {n} " * 30


class Editor:
    """In turn, adds a message, rewrites one, or changes the system prompt or the tools."""

    def __init__(self, seed):
        self.random, self.turns = random.Random(seed), count()

    @hookimpl
    def prepare_request(self, request):
        messages, place = list(request.messages), self.random.randrange(len(request.messages))
        content = [
            part.model_copy(update={"content": "[redacted]"})
            if part.type == "tool_result"
            else part
            for part in messages[place].content
        ]
        messages[place] = messages[place].model_copy(
            update={"content": (*content, TextPart(text="!"))}
        )
        changes = [
            {},
            {},
            {"messages": (*request.messages, Message.from_prompt("Be careful."))},
            {"messages": tuple(messages)},
            {"system": f"Rule {place}."},
            {"tools": ()},
        ]
        return request.model_copy(update=changes[next(self.turns) % len(changes)])


class Requests(list):
    @hookimpl
    def on_request(self, request):
        self.append(request)


def foreign_history():
    transcript = Transcript()
    for _ in range(2):
        transcript.add_user_message("Look it up.")
        odd = ToolCallPart(id="id with spaces " * 5, tool_name="no such.tool")
        transcript.apply(
            Message(role="assistant", content=(HostedToolPart(kind="web_search"), odd))
        )
    transcript.add_user_message("Now read.")
    return transcript


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("hook", [None, "edits", "compaction"])
def test_reused_encodings_equal_fresh_ones(mode, server, api, hook):
    reply, settings = APIS[api][0], settings_for(api, server)
    server.add(*[reply("Reading.", call("read", n=n)) for n in range(15)])
    server.default = reply("Done.")
    hooks = {None: [], "edits": [Editor(seed=7)], "compaction": [Compaction(500)]}[hook]
    with build_client(settings) as client:
        agent = Agent([read], client=client, hooks=[*hooks, requests := Requests()])
        mode.run(agent, foreign_history())
    assert len(requests) == 16
    assert (len(requests[-1].messages) < 30) == (hook == "compaction")
    for request, sent in zip(requests, list(server.requests), strict=True):
        with build_client(settings) as fresh:
            mode.complete(fresh, request)
        assert server.requests[-1].body == sent.body


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("system", [None, "Be brief."])
def test_a_history_of_small_and_large_messages_arrives_whole(mode, server, api, system):
    def page(size: int) -> str:
        return "é" * size

    sizes = [10, 30_000, 5, 190_000, 150_000, 7, 190_000, 9]
    server.add(*[APIS[api][0](call("page", size=size)) for size in sizes])
    server.default = APIS[api][0]("Done.")
    settings = settings_for(api, server)
    with build_client(settings) as client, build_client(settings) as fresh:
        agent = Agent([page], client=client, system=system, hooks=[requests := Requests()])
        mode.run(agent)
        mode.complete(fresh, requests[-1])
    *_, reused, whole = server.requests
    assert reused.body == whole.body
    assert list(map(len, re.findall("é+", json.dumps(reused.json, ensure_ascii=False)))) == sizes
