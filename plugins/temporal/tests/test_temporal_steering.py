"""What a client can do with a conversation, and what it is told when it cannot."""

import asyncio
import dataclasses
from datetime import timedelta
from types import SimpleNamespace

import pytest
from agentloop_openai.testing import chat_reply
from agentloop_temporal import AgentWorker, Conversations, RunCancelled, WorkerLost, workflow
from pydantic import BaseModel
from scenes import Summaries, add, chat_agent, results
from temporalio.api.common.v1 import Payload
from temporalio.client import Client, WorkflowExecutionStatus, WorkflowFailureError
from temporalio.converter import DataConverter, PayloadCodec

from agentloop import Agent, Allow, ApprovalRequired, ModelOptions, hookimpl, tool
from agentloop.errors import AgentLoopError, ConfigurationError, ConversationBusy, StoreError
from agentloop.testing import FakeClient, call
from agentloop.transcript import OUTCOME_UNKNOWN, ToolCallPart

pytestmark = [pytest.mark.temporal, pytest.mark.timeout(360)]


@pytest.fixture(autouse=True)
def short_workflow_tasks(monkeypatch):
    """A worker that shuts down can drop a workflow task, which then has to time out."""
    monkeypatch.setattr("agentloop_temporal.client.TASK_TIMEOUT", timedelta(seconds=5))


class Slow:
    """A tool that runs until it is released or cancelled."""

    def __init__(self):
        self.began, self.release, self.stopped = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def work(self) -> str:
        self.began.set()
        try:
            await self.release.wait()
        finally:
            self.stopped.set()
        return "done"

    def agent(self, *replies, **arguments):
        client = FakeClient(*replies or (call("work"), "Over."))
        return Agent([self.work, add], client=client, name="a", **arguments)


def careful():
    client = FakeClient(call("add", a=1, b=1), "Two.")
    return Agent([tool(add, needs_approval=True)], client=client, name="a")


async def test_a_run_can_be_watched_cancelled_and_resumed(fleet):
    slow, summaries, ended = Slow(), Summaries(), asyncio.Event()

    class Watcher:
        @hookimpl
        def on_tool_end(self):
            ended.set()

    calls = [call("work"), call("add", a=1, b=1)]
    async with fleet.serving(slow.agent(calls, "Over.", hooks=[summaries, Watcher()])) as started:
        conversation = await started.start("a", "Go")
        await asyncio.gather(slow.began.wait(), ended.wait())
        status = await conversation.status()
        assert (status.state, status.tool_calls, status.spent.tokens) == ("running", {"add": 1}, 15)
        assert [each.content for each in results(await conversation.transcript())] == ["2"]
        with pytest.raises(ConversationBusy):
            await conversation.resume()

        await conversation.cancel()
        with pytest.raises(RunCancelled) as caught:
            await conversation.result()
        assert [r.content for r in results(caught.value.transcript)] == [OUTCOME_UNKNOWN, "2"]
        await slow.stopped.wait()
        await conversation.resume()
        assert (await conversation.result()).text == "Over."
    assert [summary.status for summary in summaries] == ["cancelled", "completed"]


async def test_cancelling_the_workflow_stops_a_model_call_and_ends_in_a_summary(fleet):
    slow, summaries, client = Slow(), Summaries(), FakeClient()
    client.acomplete = lambda request: slow.work()
    async with fleet.serving(Agent(client=client, name="a", hooks=[summaries])) as conversations:
        conversation = await conversations.start("a", "Go")
        await slow.began.wait()
        await (handle := fleet.client.get_workflow_handle(conversation.id)).cancel()
        with pytest.raises(WorkflowFailureError):
            await handle.result()
        with pytest.raises(RunCancelled) as caught:
            await conversation.result()
        await slow.stopped.wait()
    assert summaries == [caught.value.summary]
    assert (await handle.describe()).status is WorkflowExecutionStatus.CANCELED


async def test_a_terminated_workflow_leaves_nobody_waiting(fleet):
    async with fleet.serving((slow := Slow()).agent()) as conversations:
        conversation = await conversations.start("a", "Go")
        await slow.began.wait()
        waiting = asyncio.create_task(conversation.result())
        await fleet.client.get_workflow_handle(conversation.id).terminate()
        with pytest.raises(StoreError, match="terminated"):
            await waiting


async def test_many_may_wait_for_one_result_and_give_up_waiting(fleet):
    async with fleet.serving((slow := Slow()).agent()) as conversations:
        conversation = await conversations.start("a", "Go")
        waiting = asyncio.gather(*(conversation.result() for _ in range(15)))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(conversation.result(), 1)
        slow.release.set()
        assert {result.text for result in await waiting} == {"Over."}


async def test_of_messages_sent_at_once_one_begins_a_run_and_the_others_steer_it(fleet):
    slow = Slow()
    async with fleet.serving(slow.agent("Hello.", call("work"), "Over.")) as conversations:
        await (conversation := await conversations.start("a", "Go")).result()
        await asyncio.gather(*map(conversation.send, "abcde"))
        slow.release.set()
        result = await conversation.result()
    prompts = [message.text for message in result.transcript.messages if message.written_by_user]
    assert sorted(prompts) == ["Go", *"abcde"]
    assert (result.text, result.summary.steering_messages) == ("Over.", 4)


async def test_closing_waits_for_approval_and_the_result_stays_readable(fleet):
    async with fleet.serving(careful()) as conversations:
        conversation = await conversations.start("a", "Go")
        await conversation.close()
        with pytest.raises(ApprovalRequired) as caught:
            await conversation.result()
        with pytest.raises(ConfigurationError, match="closed"):
            await conversation.send("More")
        await conversation.resume({caught.value.calls[0].id: Allow(arguments={"a": "no"})})
        with pytest.raises(ConfigurationError, match="edit"):
            await conversation.result()
        await conversation.resume({caught.value.calls[0].id: True})
        await fleet.client.get_workflow_handle(conversation.id).result()
        assert (await conversation.result()).text == "Two."
        with pytest.raises(ConfigurationError, match="closed"):
            await conversation.resume()
        await conversation.close()
        with pytest.raises(ConversationBusy, match="exists"):
            await conversations.start("a", "Go", conversation_id=conversation.id)


async def test_a_bad_decision_changes_nothing_and_cancelling_gives_up_the_wait(fleet):
    async with fleet.serving(careful()) as conversations:
        conversation = await conversations.start("a", "Go")
        with pytest.raises(ApprovalRequired) as caught:
            await conversation.result()
        for decisions in ({"other": True}, {caught.value.calls[0].id: "no"}):
            with pytest.raises(ConfigurationError):
                await conversation.resume(decisions)
        assert (await conversation.status()).state == "awaiting_approval"
        await conversation.cancel()
        await conversation.close()
        await fleet.client.get_workflow_handle(conversation.id).result()
        assert results(await conversation.transcript()) == []


async def test_a_deploy_lets_a_tool_finish_and_the_next_worker_go_on(fleet):
    slow = Slow()
    async with fleet.serving(slow.agent(call("work")), lost_after_seconds=3) as conversations:
        conversation = await conversations.start("a", "Go")
        await slow.began.wait()
        asyncio.get_running_loop().call_later(1, slow.release.set)
    async with fleet.serving(Slow().agent("New.")):
        result = await conversation.result()
    assert (results(result.transcript)[0].content, result.text) == ("done", "New.")
    assert result.summary.provider_retries == 0


async def test_a_tool_that_a_shutdown_interrupts_is_not_started_again(fleet):
    old, new = Slow(), Slow()
    async with fleet.serving(old.agent(), graceful_shutdown_timeout=timedelta()) as conversations:
        conversation = await conversations.start("a", "Go")
        await old.began.wait()
    async with fleet.serving(new.agent("New.")):
        result = await conversation.result()
    assert (results(result.transcript)[0].content, new.began.is_set()) == (OUTCOME_UNKNOWN, False)


async def test_a_model_call_is_given_up_after_three_lost_workers(fleet):
    conversation, client = await (await fleet.connect()).start("a", "Go"), FakeClient()
    agent = Agent(client=client, name="a")
    quick = {"graceful_shutdown_timeout": timedelta(), "lost_after_seconds": 2}
    for slow in (Slow(), Slow(), Slow()):
        client.acomplete = lambda request, slow=slow: slow.work()
        async with fleet.serving(agent, max_cached_workflows=0, **quick):
            await slow.began.wait()
    async with fleet.serving(agent):
        with pytest.raises(WorkerLost) as caught:
            await conversation.result()
    assert [each.error_type for each in caught.value.attempt_log] == ["WorkerLost"] * 3
    assert caught.value.summary.error_attempts_sent == 3


async def test_a_new_execution_gets_the_transcript_even_if_its_worker_forgot_it(fleet, monkeypatch):
    conversations, slow = await fleet.connect(), Slow()
    worker = AgentWorker(fleet.client, [slow.agent()], task_queue=fleet.queue)
    continue_as_new = workflow.workflow.continue_as_new

    def forgetting(**arguments):
        if (
            not workflow.workflow.info().continued_run_id
            and not workflow.workflow.unsafe.is_replaying()
        ):
            worker._sessions.clear()
        continue_as_new(**arguments)

    monkeypatch.setattr(workflow, "MAX_EVENTS", 20)
    monkeypatch.setattr(workflow.workflow, "continue_as_new", forgetting)
    slow.release.set()
    async with worker:
        result = await (conversation := await conversations.start("a", "Go")).result()
    assert (results(result.transcript)[0].content, result.summary.iterations) == ("done", 2)
    assert b"has forgotten the run" in await fleet.stored(conversation)


async def test_blank_and_repeated_call_ids_are_replaced(fleet):
    calls = [ToolCallPart(id="", tool_name="add", arguments={"a": 1, "b": b}) for b in (1, "x")]
    async with fleet.serving(Agent([add], client=FakeClient(calls, "Ok."), name="a")) as started:
        good, bad = results((await (await started.start("a", "Go")).result()).transcript)
    assert (good.content, bad.content[:17]) == ("2", "Invalid arguments")
    assert "" != good.call_id != bad.call_id


async def test_no_key_header_deps_or_strangers_error_text_enters_the_history(fleet, server):
    def leak(deps: str) -> None:
        raise ValueError(deps)

    class Failing:
        @hookimpl
        def prepare_request(self, request):
            if len(request.messages) > 1:
                raise RuntimeError("secret-error")

    server.add(chat_reply(call("leak")))
    agent = chat_agent(
        server,
        [leak],
        {"COMPATIBLE_API_KEY": "secret-key"},
        name="a",
        system="secret-system",
        deps="secret-deps",
        hooks=[Failing()],
        model_options=ModelOptions(extra_headers={"x-token": "secret-header"}),
    )
    async with agent, fleet.serving(agent) as conversations:
        conversation = await conversations.start("a", "A plain prompt")
        with pytest.raises(AgentLoopError, match="RuntimeError") as caught:
            await conversation.result()
    assert caught.value.summary.tool_errors == {"leak": 1}
    stored = await fleet.stored(conversation)
    assert (b"A plain prompt" in stored, b"secret" in stored) == (True, False)


async def test_a_payload_codec_covers_all_that_is_stored(fleet):
    class Reversing(PayloadCodec):
        async def encode(self, payloads):
            return [Payload(data=each.SerializeToString()[::-1]) for each in payloads]

        async def decode(self, payloads):
            return [Payload.FromString(each.data[::-1]) for each in payloads]

    converter = dataclasses.replace(DataConverter.default, payload_codec=Reversing())
    client = await Client.connect(fleet.address, data_converter=converter)
    agent = Agent(client=FakeClient("private " * 100_000), name="a")
    async with AgentWorker(client, [agent], task_queue=fleet.queue):
        conversation = await Conversations(client, task_queue=fleet.queue).start("a", "private")
        assert (await conversation.result()).text == "private " * 100_000
    await fleet.connect()
    assert b"private" not in await fleet.stored(conversation)


async def test_what_the_workers_lack_is_named(fleet):
    class Receipt(BaseModel):
        cents: int

    async with fleet.serving(careful()) as conversations:
        with pytest.raises(ConfigurationError, match=r"no agent 'b'\. They have: a") as caught:
            await (await conversations.start("b", "Kept")).result()
        assert caught.value.transcript.messages[0].text == "Kept"
        with pytest.raises(ConfigurationError, match="lack the output type Receipt"):
            await (await conversations.start("a", "Go", output_type=Receipt)).result()
        missing = conversations.get("missing")
        for method in (missing.result, missing.cancel, missing.resume):
            with pytest.raises(ConfigurationError, match="no conversation 'missing'"):
                await method()


async def test_an_agent_that_cannot_work_here_is_refused_when_the_worker_is_made(fleet):
    def whose(deps: str) -> str:
        return deps

    await fleet.connect()
    for agents, reason in (
        ([], "at least one"),
        (careful(), "a list"),
        ([Agent(client=FakeClient())], "its own name"),
        ([careful(), careful()], "its own name"),
        ([Agent(client=FakeClient(), name="a", store=SimpleNamespace(claim=print))], "has a store"),
        ([Agent([whose], client=FakeClient(), name="a")], "takes deps"),
    ):
        with pytest.raises(ConfigurationError, match=reason):
            AgentWorker(fleet.client, agents, task_queue=fleet.queue)


async def test_an_approval_is_not_spent_on_a_worker_that_lacks_the_tool(fleet):
    wanted = call("add", a=1, b=2)
    whole = Agent([tool(add, needs_approval=True)], client=FakeClient(wanted, "3."), name="a")
    async with fleet.serving(whole) as conversations:
        conversation = await conversations.start("a", "Go")
        with pytest.raises(ApprovalRequired):
            await conversation.result()
    async with fleet.serving(whole.replace(tools=[])):
        await conversation.resume({wanted.id: True})
        with pytest.raises(ConfigurationError, match="still waits"):
            await conversation.result()
    async with fleet.serving(whole):
        await conversation.resume({wanted.id: True})
        assert results((await conversation.result()).transcript)[0].content == "3"
