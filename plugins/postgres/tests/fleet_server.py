"""One of several servers. It begins or resumes any conversation that is free, until it is killed.

The file "customers" names the conversations that there should be so far. Each payment adds a line
to the file "ledger", which is the record of what really happened.
"""

import asyncio
import random
import sys
from contextlib import suppress
from pathlib import Path

from agentloop_postgres import PostgresStore

from agentloop import Agent
from agentloop.errors import ConversationBusy
from agentloop.testing import FakeClient
from agentloop.transcript import Message, ToolCallPart

ROUNDS, LEASE_SECONDS, RUNS_AT_ONCE = 3, 2, 10


def next_step(request):
    name, done = request.messages[0].text, len(request.messages) // 2
    if done == ROUNDS:
        return f"Done with {name}."
    return ToolCallPart(id=f"call_{done}", tool_name="pay", arguments={"bill": f"{name}/{done}"})


async def serve(store, customers, ledger):
    async def pay(bill: str) -> str:
        ledger.write(f"{bill}\n".encode())
        await asyncio.sleep(random.uniform(0.05, 0.3))
        return bill

    async def work():
        while True:
            names = set(customers.read_text().split())
            done = await asyncio.to_thread(store.conversations, status="completed", limit=10**6)
            if left := sorted(names - {info.id for info in done}):
                name = random.choice(left)
                agent = Agent([pay], client=FakeClient(*[next_step] * (ROUNDS + 1)), store=store)
                with suppress(ConversationBusy):
                    await agent.arun(Message.from_prompt(name, id="first"), conversation_id=name)
            await asyncio.sleep(0.1)

    await asyncio.gather(*(work() for _ in range(RUNS_AT_ONCE)))


if __name__ == "__main__":
    url, schema, folder = sys.argv[1:]
    with (
        PostgresStore(url, schema=schema, lease_seconds=LEASE_SECONDS) as opened,
        open(Path(folder, "ledger"), "ab", buffering=0) as file,
    ):
        print("ready", flush=True)
        asyncio.run(serve(opened, Path(folder, "customers"), file))
