"""A request whose history was encoded earlier in the run has the same bytes as a fresh one."""

import random

import pytest
from agentloop_anthropic.testing import messages_reply
from agentloop_openai.testing import chat_reply, responses_reply

from agentloop import Agent, Compaction, Settings, Transcript, build_client, hookimpl
from agentloop.testing import call
from agentloop.transcript import HostedToolPart, Message, TextPart, ToolCallPart

APIS = {
    "chat": (chat_reply, {"LLM_PROVIDER": "openai", "OPENAI_API": "completions"}),
    "responses": (responses_reply, {"LLM_PROVIDER": "openai"}),
    "messages": (messages_reply, {"LLM_PROVIDER": "anthropic"}),
}


def read(n: int) -> str:
    return f"secret page {n} " * 30


class Editor:
    """Now and then rewrites one message, the system prompt or the tools."""

    def __init__(self, seed):
        self.random = random.Random(seed)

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
            {"messages": tuple(messages)},
            {"system": f"Rule {place}."},
            {"tools": ()},
        ]
        return request.model_copy(update=self.random.choice(changes))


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
    reply, env = APIS[api]
    env = env | {"OPENAI_BASE_URL": f"{server.url}/v1", "ANTHROPIC_BASE_URL": server.url}
    settings = Settings.from_env(env | {"OPENAI_API_KEY": "key", "ANTHROPIC_API_KEY": "key"})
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
