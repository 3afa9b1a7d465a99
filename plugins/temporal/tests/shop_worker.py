"""A worker process for tests and measurements: shop_worker.py ADDRESS QUEUE FOLDER [PROMPT...]

Its model and tools note what they do in files, so that a test sees it after a `kill -9`. While a
file named `hold` exists, the calls that a conversation's prompt names do not return. It also
runs on the release of version 1, and so begins a conversation for each PROMPT itself.
"""

import asyncio
import os
import sys
from pathlib import Path

from agentloop_temporal import AgentWorker, Conversations, session, workflow
from temporalio.client import Client

from agentloop import Agent, Ask, current_call, hookimpl, tool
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
    "helper:charge,refund" gives the words after the colon to a sub-agent.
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
            if name.startswith("helper:"):
                name, arguments = "helper", {"task": words[turn][7:].replace(",", " ")}
            part = ToolCallPart(id=f"{name}-{turn}", tool_name=name, arguments=arguments)
        usage = Usage(input_tokens=10, output_tokens=5)
        return ModelResponse(content=(part,), stop_reason=StopReason.END_TURN, usage=usage)


class AskAboutRefunds:
    @hookimpl
    def before_tool(self, call):
        return Ask() if call.tool_name == "refund" else None


class Audit:
    @hookimpl
    def on_conversation_start(self, context):
        note("starts", context.conversation_id)

    @hookimpl
    def on_conversation_end(self, summary):
        note("ends", f"{summary.conversation_id} {summary.status}")


async def leave_workflows_when_told(worker):
    """Go on with steps alone, so that a test knows which worker gets the next workflow task."""
    while not (folder / f"steps-only-{os.getpid()}").exists():
        await asyncio.sleep(0.2)
    await worker._workers[0].shutdown()
    note("stopped")


def stop_the_release_in(method):
    """Have a worker of version 1 hang in a method of a session."""

    async def hang(*arguments):
        note("hanging")
        await asyncio.Event().wait()

    setattr(session.Session, method, hang)


async def main():
    if method := os.environ.get("STOP_IN"):
        stop_the_release_in(method)
    if events := os.environ.get("MAX_EVENTS"):  # version 1 has the other name for it
        workflow.MAX_EVENTS = workflow.MOST_EVENTS = int(events)
    tools = [
        charge,
        tool(charge, name="look_up", idempotent=True),
        tool(charge, name="refund", needs_approval=True),
    ]
    shared = {"client": Retrying(Script()), "hooks": [Audit()]}
    own = [*tools[:2], tool(charge, name="refund")]
    helper = Agent(own, name="helper", client=Script(), hooks=[AskAboutRefunds()])
    tools.append(helper.as_tool("Follows a prompt."))
    agents = [
        Agent(tools, name="shop", summary_options=SummaryOptions(timeline=True), **shared),
        Agent(tools, name="hurried", deadline_seconds=6, **shared),
    ]
    client = await Client.connect(address)
    async with AgentWorker(client, agents, task_queue=queue, lost_after_seconds=8) as worker:
        for prompt in sys.argv[4:]:
            started = await Conversations(client, task_queue=queue).start("shop", prompt)
            note("started", started.id)
        note("ready")
        await leave_workflows_when_told(worker)
        await asyncio.Event().wait()


asyncio.run(main())
