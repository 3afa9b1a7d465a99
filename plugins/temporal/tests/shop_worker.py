"""A worker process for tests and measurements: shop_worker.py ADDRESS QUEUE FOLDER.

Its model and tools note what they do in files, so that a test sees it after a `kill -9`. While a
file named `hold` exists, the calls that a conversation's prompt names do not return.
"""

import asyncio
import os
import sys
from pathlib import Path

from agentloop_temporal import AgentWorker
from temporalio.client import Client

from agentloop import Agent, current_call, hookimpl, tool
from agentloop.errors import RateLimited
from agentloop.provider import ModelResponse, StopReason, Usage
from agentloop.retry import Retrying
from agentloop.summary import SummaryOptions
from agentloop.transcript import TextPart, ToolCallPart

address, queue, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])


def note(name, text=""):
    with (folder / name).open("a") as file:
        file.write(f"{os.getpid()} {text}\n")


async def held():
    while (folder / "hold").exists():
        await asyncio.sleep(0.05)


async def charge(hold: bool) -> str:
    scope = current_call()
    note(scope.call_id.partition("-")[0], scope.context.conversation_id)
    if hold:
        await held()
    return "done"


class Script:
    """Follows a prompt such as "charge! look_up": one tool a turn, held if marked with "!".

    "think" is no tool: the model fails once, and then its second attempt is held.
    """

    name = model = "script"

    def complete(self, request):
        raise NotImplementedError

    async def acomplete(self, request):
        words = request.messages[0].text.split()
        if "think" in words:
            note("attempts")
            if len((folder / "attempts").read_text().splitlines()) == 1:
                raise RateLimited("Slow down.", status_code=429, retry_after=0.01)
            await held()
            words.remove("think")
        part, turn = TextPart(text="Finished."), len(request.messages) // 2
        if turn < len(words):
            name, arguments = words[turn].rstrip("!"), {"hold": words[turn].endswith("!")}
            part = ToolCallPart(id=f"{name}-{turn}", tool_name=name, arguments=arguments)
        usage = Usage(input_tokens=10, output_tokens=5)
        return ModelResponse(content=(part,), stop_reason=StopReason.END_TURN, usage=usage)


class Audit:
    @hookimpl
    def on_conversation_start(self, context):
        note("starts", context.conversation_id)

    @hookimpl
    def on_conversation_end(self, summary):
        note("ends", f"{summary.conversation_id} {summary.status}")


async def main():
    tools = [
        charge,
        tool(charge, name="look_up", idempotent=True),
        tool(charge, name="refund", needs_approval=True),
    ]
    shared = {"client": Retrying(Script()), "hooks": [Audit()]}
    agents = [
        Agent(tools, name="shop", summary_options=SummaryOptions(timeline=True), **shared),
        Agent(tools, name="hurried", deadline_seconds=6, **shared),
    ]
    client = await Client.connect(address)
    async with AgentWorker(client, agents, task_queue=queue, lost_after_seconds=8):
        note("ready")
        await asyncio.Event().wait()


asyncio.run(main())
