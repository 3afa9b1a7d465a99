"""What ChatApp adds before the first token, and its memory for 1,000 open streams.

Run it with `tox -e bench-web`. The model is a script that answers at once, in uvicorn's process.
"""

import asyncio
import json
import os
import resource
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from postgres_server import postgres_server
from web_servers import uvicorn
from web_shop import script

REQUESTS = 200
STREAMS = 1000


def create_app():
    """ChatApp, and beside it the least that can stream the same agent: no store and no protocol."""
    from agentloop_web import ChatApp, User
    from starlette.applications import Starlette
    from starlette.responses import StreamingResponse
    from web_shop import Actor

    from agentloop import Agent
    from agentloop.events import TextDelta
    from agentloop.store import open_store

    agent = Agent(client=Actor(None))

    async def identify(request):
        return User("ada")

    async def bare(request):
        async def text(prompt):
            async with agent.astream(prompt) as stream:
                async for event in stream:
                    if isinstance(event, TextDelta):
                        yield event.text

        return StreamingResponse(text((await request.json())["messages"][0]["content"]))

    chat = ChatApp(agent.replace(store=open_store(os.environ["STORE"])), identify=identify)
    app = Starlette(lifespan=chat.lifespan)
    app.add_route("/bare", bare, methods=["POST"])
    app.mount("/", chat)
    return app


async def until_first_token(url, path, chat, *rest):
    """The seconds that it took, and the open connection."""
    # The prompt spells the token otherwise, since AG-UI sends the prompt back first.
    prompt = script(["FIRST", *rest]).replace("FIRST", "\\u0046IRST")
    message = {"id": os.urandom(8).hex(), "role": "user", "content": prompt}
    message["parts"] = [{"type": "text", "text": prompt}]
    body = json.dumps({"id": chat, "threadId": chat, "runId": "r", "messages": [message]})
    head = f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port, limit=1 << 24)
    began = time.perf_counter()
    writer.write(f"{head}connection: close\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
    await reader.readuntil(b"FIRST" if path == "/bare" else b'"delta":"FIRST')
    return time.perf_counter() - began, reader, writer


async def times_ms(url, path, chats):
    """The first decile, which a busy machine disturbs least, and the median."""
    times = []
    for chat in chats:
        seconds, reader, writer = await until_first_token(url, path, chat, {"sleep": 0.02})
        await reader.read()
        writer.close()
        times.append(1000 * seconds)
    return statistics.quantiles(times, n=10)[0], statistics.median(times)


def status_of(process, name):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


async def measure(name, server):
    def new_chats(count):
        return [os.urandom(8).hex() for _ in range(count)]

    url = server.url
    bare = await times_ms(url, "/bare", new_chats(REQUESTS))
    print(f"{name}, in ms as first decile / median. The bare route: {bare[0]:.1f} / {bare[1]:.1f}")
    for path in ("/ai-sdk", "/ag-ui"):
        await times_ms(url, path, (old := new_chats(1)) * 35)
        for case, chats in ("a new chat", new_chats(REQUESTS)), ("turns 36 to 65", old * 30):
            decile, median = await times_ms(url, path, chats)
            print(f"  {path}, {case}: adds {decile - bare[0]:.1f} / {median - bare[1]:.1f}")
    before = status_of(server.process, "VmRSS")
    streams = [
        await until_first_token(url, "/ai-sdk", chat, *[" word"] * 100, {"sleep": 500})
        for chat in new_chats(STREAMS)
    ]
    grown = (status_of(server.process, "VmRSS") - before) / 1024
    print(
        f"  {STREAMS} open streams: {grown:.0f} MiB, {status_of(server.process, 'Threads')} threads"
    )
    for _, _, writer in streams:
        writer.close()


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with TemporaryDirectory() as folder, postgres_server() as database:
        for name, store in ("SQLite", f"{folder}/chats.db"), ("PostgreSQL", database.url):
            here = ["--app-dir", str(Path(__file__).parent)]
            with uvicorn("web:create_app", *here, STORE=store) as server:
                server.wait_until_up()
                asyncio.run(measure(name, server))


if __name__ == "__main__":
    main()
