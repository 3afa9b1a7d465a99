"""Real servers that are shut down, killed and frozen, on a database that is restarted."""

import asyncio
import json
import random
import re
import signal
import time
from collections import Counter
from contextlib import ExitStack, suppress

import httpx
import pytest
from agentloop_postgres import PostgresStore
from agentloop_sqlite import SQLiteStore
from postgres_server import postgres_server
from web_servers import shop_server
from web_shop import calling, effects, script

LEASE_SECONDS = 3
MARK = re.compile(r"<(\d+)>")


def body_of(message):
    """Every owner's chat has the same id."""
    return {"id": "chat", "messages": [message]}


def prompt(*replies):
    return {"id": "m", "role": "user", "parts": [{"type": "text", "text": script(*replies)}]}


def wait_for(condition):
    while not condition():
        time.sleep(0.05)


@pytest.mark.web
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["shut down", "killed"])
def test_another_server_finishes_a_run_that_nobody_watches(how, tmp_path):
    message = prompt([calling("pack", item="a", wait="packed")], [calling("pack", item="b")], ["."])
    with shop_server(tmp_path) as first, SQLiteStore(tmp_path / "chats.db") as store:
        first.wait_until_up()
        options = {"json": body_of(message), "headers": {"x-user": "ada"}, "trust_env": False}
        with httpx.stream("POST", f"{first.url}/chat/ai-sdk", **options):
            wait_for((tmp_path / "packed.reached").exists)
        first.process.send_signal(how)
        with shop_server(tmp_path) as second:
            second.wait_until_up()
            (tmp_path / "packed").touch()
            wait_for(lambda: store.conversations(status="completed"))
        (info,) = store.conversations()
        first_result = store.load(info.id).messages[2].tool_results[0]
        endings = [summary.status for summary in store.summaries(info.id)]
    assert effects(tmp_path) == ["pack a for Ada", "pack b for Ada"]
    if how == signal.SIGTERM:
        assert (first_result.is_error, endings) == (False, ["cancelled", "completed"])
    else:
        assert (first_result.is_error, endings) == (True, ["completed"])


class Customer:
    """Sends each request again, to any server, until a stream has ended properly."""

    def __init__(self, number, client, servers):
        self.number, self.client, self.servers = number, client, servers
        self.random = random.Random(number)
        self.marks_seen, self.repeats = set(), 0
        self.stays = number % 3 > 0

    def message(self):
        mark, pause = f"<{self.number}>", {"sleep": 0.5}
        replies = [
            [mark, pause, ".", calling("pack", item=f"{mark}{step}", seconds=0.5)]
            for step in range(3)
        ]
        if self.stays:
            replies.insert(2, [mark, calling("refund", cents=self.number)])
        return prompt(*replies, [mark, pause, " Done."])

    async def shop(self, after_seconds):
        await asyncio.sleep(after_seconds)
        chunks = await self.post(self.message())
        if self.stays:
            (call_id,) = {c["toolCallId"] for c in chunks if c["type"] == "tool-approval-request"}
            part = {"type": "tool-refund", "toolCallId": call_id, "state": "approval-responded"}
            parts = [{"type": "step-start"}] * 3 + [part | {"approval": {"approved": True}}]
            answer = {"id": chunks[0]["messageId"], "role": "assistant", "parts": parts}
            chunks = await self.post(answer)
            assert "".join(chunk.get("delta", "") for chunk in chunks).endswith(" Done.")

    async def post(self, message):
        while True:
            with suppress(httpx.TransportError):
                if chunks := await self.try_once(message):
                    return chunks
            self.repeats += 1
            await asyncio.sleep(0.2)

    async def try_once(self, message):
        url, chunks = f"{self.random.choice(self.servers).url}/chat/ai-sdk", []
        options = {"json": body_of(message), "headers": {"x-user": f"user{self.number}"}}
        async with self.client.stream("POST", url, **options) as response:
            assert response.status_code in (200, 503)
            async for line in response.aiter_lines():
                self.marks_seen.update(MARK.findall(line))
                if line.startswith("data: {"):
                    chunks.append(chunk := json.loads(line.removeprefix("data: ")))
                    # Those who do not stay close the tab, and never come back.
                    if chunk["type"] == ("finish" if self.stays else "text-delta"):
                        return chunks
                    assert "unavailable" in chunk.get("errorText", "unavailable") or (
                        chunk["type"] == "tool-output-error"
                    )


def do_harm(servers, database, rounds):
    for number in range(rounds):
        killed, frozen = servers[number % 3], servers[(number + 1) % 3]
        time.sleep(2)
        killed.kill()
        killed.start()
        killed.wait_until_up()
        frozen.process.send_signal(signal.SIGSTOP)
        time.sleep(LEASE_SECONDS + 2)
        frozen.process.send_signal(signal.SIGCONT)
        time.sleep(1)
        database.stop()
        database.start()


async def go_shopping(servers, database, count, rounds):
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(timeout=8, limits=limits, trust_env=False) as client:
        customers = [Customer(number, client, servers) for number in range(count)]
        harm = asyncio.to_thread(do_harm, servers, database, rounds)
        visits = [each.shop(12 * rounds * each.number / count) for each in customers]
        await asyncio.gather(harm, *visits)
    return customers


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("count", "rounds"),
    [pytest.param(45, 1, marks=pytest.mark.web), pytest.param(300, 3, marks=pytest.mark.soak)],
)
def test_three_servers_on_one_database_lose_and_repeat_nothing(count, rounds, tmp_path):
    with postgres_server() as database, ExitStack() as stack:
        servers = [
            stack.enter_context(shop_server(tmp_path, database.url, lease_seconds=LEASE_SECONDS))
            for _ in range(3)
        ]
        for server in servers:
            server.wait_until_up()
        customers = asyncio.run(go_shopping(servers, database, count, rounds))
        store = stack.enter_context(PostgresStore(database.url))
        wait_for(lambda: not any(store.conversations(status=s) for s in ("running", "interrupted")))
        listed = store.conversations(limit=2 * count)
        transcripts = {info.correlation_id: store.load(info.id) for info in listed}

    assert Counter(info.status for info in listed) == {"completed": count}
    done = Counter(effects(tmp_path))
    assert max(done.values()) == 1
    unknown = 0
    for customer in customers:
        messages = transcripts[f"user{customer.number}"].messages
        assert customer.marks_seen == {str(customer.number)}
        assert messages[-1].text == f"<{customer.number}> Done."
        assert len(messages) == (10 if customer.stays else 8)
        for reply, answer in zip(messages[1:-1:2], messages[2::2], strict=True):
            arguments = reply.tool_calls[0].arguments
            effect = f"refund {customer.number}"
            if "item" in arguments:
                effect = f"pack {arguments['item']} for User{customer.number}"
            assert effect in done or "outcome is unknown" in answer.tool_results[0].content
            unknown += answer.tool_results[0].is_error
    repeats = sum(customer.repeats for customer in customers)
    assert repeats, "no fault reached a client"
    print(f"{len(done)} tool calls, {unknown} of unknown outcome; {repeats} requests sent again")
