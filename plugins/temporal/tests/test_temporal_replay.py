"""Histories that an earlier version wrote must replay, or an upgrade would strand conversations.

The files in histories/ are never rewritten. To add one for a new release, run this file's tests
with RECORD_HISTORY set to its name.
"""

import asyncio
import os
from pathlib import Path

import pytest
from agentloop_temporal import ConversationWorkflow
from scenes import add
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer
from temporalio.workflow import NondeterminismError

from agentloop import Agent, Allow, ApprovalRequired, Deny, Result, hookimpl, tool
from agentloop.errors import ContextLengthExceeded, RateLimited
from agentloop.loop._batch import Batch
from agentloop.retry import Retrying
from agentloop.testing import FakeClient, call

pytestmark = [pytest.mark.temporal, pytest.mark.timeout(360)]

FOLDER = Path(__file__).with_name("histories")
STORED = sorted(FOLDER.glob("*.json"))


class EveryKind:
    @hookimpl
    def prepare_request(self):
        return None

    @hookimpl
    def before_tool(self, call):
        return Deny("No zeros.") if 0 in call.arguments.values() else None

    @hookimpl
    def before_prompt(self):
        return None

    @hookimpl
    def after_tool(self):
        return None

    @hookimpl
    def recover(self, notes):
        notes["recovered"] = True
        return True

    @hookimpl
    def on_tool_end(self):
        return None


async def replay(text):
    history = WorkflowHistory.from_json("recorded", text)
    await Replayer(workflows=[ConversationWorkflow]).replay_workflow(history)


async def test_a_new_history_replays(fleet):
    waiting, steered = asyncio.Event(), asyncio.Event()

    async def wait() -> None:
        waiting.set()
        await steered.wait()

    client = FakeClient(
        RateLimited("Slow down.", retry_after=0.01),
        [call("add", a=1, b=1), call("add", a=1, b=2), call("add", a=0, b=0), call("add")],
        ContextLengthExceeded("Too long."),
        [refund := call("refund", a=2, b=2), call("helper", task="Add")],
        call("closer"),
    )
    inner = FakeClient(external := call("add", a=3, b=3), "Six.")
    helper = Agent([tool(add, external=True)], client=inner, name="helper")
    last = FakeClient(call("wait"), "Done.", call("add", a=4, b=4))
    closer = Agent([wait, tool(add, ends_run=True)], client=last, name="closer")
    tools = [add, tool(add, name="refund", needs_approval=True, timeout_seconds=60)]
    tools += [helper.as_tool("Help."), closer.as_handoff("Close.")]
    agent = Agent(tools, client=Retrying(client), name="a", hooks=[EveryKind()])
    async with fleet.serving(agent) as conversations:
        conversation = await conversations.start("a", "Go")
        with pytest.raises(ApprovalRequired):
            await conversation.result()
        await conversation.resume({refund.id: Allow(arguments={"a": 1, "b": 2})})
        with pytest.raises(ApprovalRequired):
            await conversation.result()
        await conversation.resume({external.id: Result(6)})
        await waiting.wait()
        await conversation.send("Hurry")
        steered.set()
        await conversation.result()
        await conversation.send("Thanks")
        await conversation.close()
        await fleet.client.get_workflow_handle(conversation.id).result()
        assert (await conversation.result()).output == 8
    (history,) = await fleet.histories(conversation)
    await replay(history.to_json())
    if name := os.environ.get("RECORD_HISTORY"):
        with (FOLDER / f"{name}.json").open("x") as file:
            file.write(history.to_json() + "\n")


@pytest.mark.parametrize("file", STORED, ids=lambda file: file.stem)
async def test_a_stored_history_replays(file):
    await replay(file.read_text())


@pytest.mark.parametrize("file", STORED, ids=lambda file: file.stem)
async def test_a_change_to_the_order_of_the_loops_steps_is_caught(file, monkeypatch):
    monkeypatch.setattr(Batch, "_has_room_for", lambda batch, tool: not batch._running)
    with pytest.raises(NondeterminismError):
        await replay(file.read_text())
