"""Puts the world's model behind OpenAI's batch API, on loopback."""

import zlib
from contextlib import contextmanager

import openai
from agentloop_batch import Batched
from agentloop_batch.testing import BatchApis
from agentloop_openai.testing import chat_reply, error_reply

from agentloop import Settings, build_client
from agentloop.client import Wrapper
from agentloop.errors import ContextLengthExceeded
from agentloop.testing import ScriptedServer


class Tagged(Wrapper):
    """Names each request in its body, so that the server can give the model the original."""

    def __init__(self, client, model, asked):
        super().__init__(client)
        self.scripted, self.asked = model, asked

    def exchange(self, request, call):
        tag = str(zlib.crc32(request.model_dump_json().encode()))
        self.asked[tag] = self.scripted, request.without_deferred()
        tagged = request.model_copy(update={"extra_body": {"user": tag}})
        return self.clients[0].ask(tagged, call)


@contextmanager
def batch_api():
    """Gives a function that makes a model's client, anew for each process."""
    asked = {}

    def answer(item):
        model, request = asked[item.json["user"]]
        try:
            response = model.complete(request)
        except ContextLengthExceeded:
            return error_reply(400, code="context_length_exceeded")(item)
        usage = {"prompt_tokens": response.usage.input_tokens, "completion_tokens": 7}
        pieces = [part.text if part.type == "text" else part for part in response.content]
        return chat_reply(*pieces, finish=None if pieces else "length", usage=usage)(item)

    def client_for(model):
        env = {"OPENAI_API": "completions"}
        inner = build_client(Settings.from_env(env, model="openai:gpt-4.1", http_client=sdk))
        return Tagged(Batched(inner, max_items=1, poll_seconds=0.002), model, asked)

    with (
        ScriptedServer(default=BatchApis(answer)) as server,
        openai.OpenAI(api_key="scripted", base_url=f"{server.url}/v1") as sdk,
    ):
        yield client_for
