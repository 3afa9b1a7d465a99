"""Agents on a scripted server: on each API, and through each kind of transport."""

import asyncio
import os
import ssl
from contextlib import ExitStack, suppress

import httpx
import httpx2
import pytest
from agentloop_anthropic.testing import messages_reply
from agentloop_gemini.testing import gemini_reply
from agentloop_openai.testing import chat_reply, responses_reply
from waits import wait_until

from agentloop import Agent
from agentloop.errors import ProviderError

KEY = "sk-canary/key+0123456789"
APIS = {
    "chat": ("compatible", chat_reply),
    "responses": ("openai", responses_reply),
    "messages": ("anthropic", messages_reply),
    "gemini": ("gemini", gemini_reply),
}
HTTPX = {"httpx": httpx.Client, "httpx_async": httpx.AsyncClient}
HTTPX2 = {"httpx2": httpx2.Client, "httpx2_async": httpx2.AsyncClient}
TRUSTS_NOBODY = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # spares loading the usual certificates


def close_async_client(client):
    """httpx keeps a connection that was cancelled just as it opened, and its loop has ended."""
    with suppress(RuntimeError):
        asyncio.run(client.aclose())


class Scene:
    """One API, one transport and a server."""

    key = KEY
    wait_until = staticmethod(wait_until)

    def __init__(self, api, transport, server, opened):
        self.api, self.transport, self.server, self._opened = api, transport, server, opened
        self.provider, self.reply = APIS[api]

    def agent(self, tools=(), *, url=None, env=None, httpx_options=None, **arguments):
        prefix = self.provider.upper()
        variables = {
            f"{prefix}_BASE_URL": url or self.server.url,
            f"{prefix}_API_KEY": KEY,
            f"{prefix}_MODEL": "scripted",
            "LLM_RETRY_WAIT_SECONDS": "0.001",
            **(env or {}),
        }
        arguments["http_client"] = self._http_client(httpx_options or {})
        agent = Agent.from_env(variables, tools, model=self.provider, **arguments)
        return self._opened.enter_context(agent)

    def _http_client(self, options):
        if self.transport == "own":
            return None
        options = {"verify": TRUSTS_NOBODY, "trust_env": False, **options}
        kind = (HTTPX | HTTPX2)[self.transport]
        if not self.transport.endswith("async"):
            return self._opened.enter_context(kind(**options))
        # httpx cannot close a connection whose loop has ended, so none is kept.
        library = httpx2 if self.transport in HTTPX2 else httpx
        client = kind(limits=library.Limits(max_keepalive_connections=0), **options)
        self._opened.callback(close_async_client, client)
        return client

    def failure(self, mode, *replies, **arguments):
        """The error of a run whose server has only these replies, the last one for ever."""
        self.server.add(*replies)
        self.server.default = replies[-1] if replies else None
        with pytest.raises(ProviderError) as caught:
            mode.run(self.agent(**arguments))
        assert caught.value.summary.status == "provider_error"
        return caught.value


@pytest.fixture(autouse=True)
def _no_ambient_proxies(monkeypatch):
    for name in os.environ:
        if name.upper().endswith(("_PROXY", "CERT_FILE", "CERT_DIR")):
            monkeypatch.delenv(name)


@pytest.fixture
def make_scene(server):
    with ExitStack() as opened:
        yield lambda api, transport: Scene(api, transport, server, opened)


@pytest.fixture(params=[*APIS, *HTTPX])
def scene(request, make_scene):
    """Each API on our transport, and Chat Completions through a user's httpx clients."""
    name = request.param
    return make_scene(name, "own") if name in APIS else make_scene("chat", name)


@pytest.fixture(params=APIS)
def each_api(request, make_scene):
    """For what a transport has no part in."""
    return make_scene(request.param, "own")


@pytest.fixture(params=["own", *HTTPX, *HTTPX2])
def each_transport(request, make_scene):
    """For what happens below any API."""
    return make_scene("chat", request.param)


@pytest.fixture
def own(make_scene):
    """For what only our transport does."""
    return make_scene("chat", "own")
