import asyncio
import json

import pytest
from agentloop_anthropic.testing import messages_error, messages_reply
from agentloop_batch import Batched
from agentloop_batch.testing import BatchApis
from agentloop_openai.testing import chat_reply, error_reply, responses_reply

from agentloop import Settings, build_client
from agentloop.testing import call

KEY = "sk-not-a-real-key"
REPLIES = {"messages": messages_reply, "responses": responses_reply, "completions": chat_reply}


class Provider:
    """One API on loopback. Its model answers in capitals, after a call of any tool it is offered.

    Attributes:
        failures: By prompt, what its next items come to in place of an answer.
    """

    key = KEY

    def __init__(self, api, server):
        self.api, self.server, self.failures = api, server, {}
        self.name = "anthropic" if api == "messages" else "openai"
        server.default = self.apis = BatchApis(self.answer)
        prefix = self.name.upper()
        self.env = {
            "LLM_PROVIDER": self.name,
            "LLM_RETRY_WAIT_SECONDS": "0.001",
            "OPENAI_API": api,
            **({"OPENAI_MODEL": "gpt-4.1"} if api == "completions" else {}),
            f"{prefix}_API_KEY": KEY,
            f"{prefix}_BASE_URL": server.url,
        }

    def answer(self, request):
        prompt, history = self.prompt_of(request), self.history_of(request)
        if failures := self.failures.get(prompt):
            failure = failures.pop(0)
            return failure(request) if callable(failure) else failure
        if request.json.get("tools") and len(history) == 1:
            return REPLIES[self.api](call("measure", text=prompt))(request)
        return REPLIES[self.api](prompt.upper())(request)

    def history_of(self, request):
        history = request.json.get("messages") or request.json["input"]
        return [each for each in history if each.get("role") not in ("system", "developer")]

    def prompt_of(self, request):
        content = self.history_of(request)[0]["content"]
        return content if isinstance(content, str) else content[0]["text"]

    def error(self, status, message="No."):
        if self.name == "openai":
            return error_reply(status, message)
        kind = "invalid_request_error" if status == 400 else "api_error"
        return messages_error(kind, message, status)

    def client(self, http_client=None, **options):
        inner = build_client(Settings.from_env(self.env, http_client=http_client))
        return Batched(inner, **{"gather_seconds": 0.05, "poll_seconds": 0.01} | options)

    def prompts(self):
        """Those of each batch that was submitted."""
        batches = self.apis.batches
        return [sorted(map(self.prompt_of, batch.requests.values())) for batch in batches]

    def on_creation(self, handle):
        """Have `handle(request)` answer each request that would create a batch."""

        def answer(request):
            creates = request.method == "POST" and request.path.endswith("/batches")
            return handle(request) if creates else self.apis(request)

        self.server.default = answer

    @staticmethod
    def run_all(agent, prompts):
        async def together():
            runs = [agent.arun_result(each, conversation_id=json.dumps(each)) for each in prompts]
            return await asyncio.gather(*runs, return_exceptions=True)

        return asyncio.run(together())


@pytest.fixture(params=REPLIES)
def provider(request, server):
    return Provider(request.param, server)


@pytest.fixture
def claude(server):
    return Provider("messages", server)


@pytest.fixture
def gpt(server):
    return Provider("responses", server)
