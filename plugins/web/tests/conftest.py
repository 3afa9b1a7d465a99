"""Calls a `ChatApp` in this process, with no socket."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx
import pytest
from agentloop_sqlite import SQLiteStore
from agentloop_web import ChatApp
from web_shop import identify, shop_agent


class Browser:
    """Speaks the AI SDK's protocol, as the user Ada unless told otherwise."""

    def __init__(self, app, folder):
        async def watched(scope, receive, send):
            async def note(message):
                if message["type"] == "http.response.start" and scope["method"] == "POST":
                    self.posts_accepted += 1
                await send(message)

            await app(scope, receive, note)

        transport = httpx.ASGITransport(watched, raise_app_exceptions=False)
        self.client = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")
        self.folder, self.posts_accepted = folder, 0

    async def post(self, *messages, user="ada", headers=(), **fields):
        body = {"id": "chat", "messages": messages, **fields}
        return await self.client.post(
            "/ai-sdk", json=body, headers={"x-user": user, **dict(headers)}
        )

    async def send(self, text, id="m1", **options):
        message = {"id": id, "role": "user", "parts": [{"type": "text", "text": text}]}
        return await self.post(message, **options)

    async def answer(self, user="ada", **changes):
        """Post the last message back, with changes to its last part."""
        message = (await self.history())[-1]
        message["parts"][-1] |= changes
        return await self.post(message, user=user)

    async def get(self, path, user="ada"):
        return await self.client.get(path, headers={"x-user": user})

    async def history(self, user="ada"):
        return (await self.get("/ai-sdk/chat/messages", user)).json()

    async def texts(self):
        messages = await self.history()
        return ["".join(part.get("text", "") for part in each["parts"]) for each in messages]

    async def stop(self, user="ada"):
        return await self.client.post("/ai-sdk/chat/stop", headers={"x-user": user})

    async def until_gate(self, name):
        while not (self.folder / f"{name}.reached").exists():
            await asyncio.sleep(0.005)

    async def begin(self, text, gate, **options):
        """Send a message, and return its response's task once the run is at the gate."""
        task = asyncio.create_task(self.send(text, **options))
        await self.until_gate(gate)
        return task

    @staticmethod
    def chunks(response):
        lines = [line for line in response.text.split("\n\n") if line.startswith("data: {")]
        return [json.loads(line.removeprefix("data: ")) for line in lines]

    @classmethod
    def said(cls, response):
        return "".join(c["delta"] for c in cls.chunks(response) if c["type"] == "text-delta")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def store(tmp_path):
    with SQLiteStore(tmp_path / "chats.db") as opened:
        yield opened


@pytest.fixture
def serving(store, tmp_path):
    """Starts one more server on the store."""

    @asynccontextmanager
    async def serve(agent=None, **settings):
        settings = {"identify": identify, "shutdown_seconds": 0.01, **settings}
        app = ChatApp(agent or shop_agent(tmp_path, store), **settings)
        browser = Browser(app, tmp_path)
        async with app.lifespan(), browser.client:
            yield browser

    return serve


@pytest.fixture
async def browser(serving):
    async with serving() as connected:
        yield connected
