"""Calls that wait for a person, in this process or another, with a store or without."""

import asyncio
import json
import pickle
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest
from agentloop_sqlite import SQLiteStore
from scenes import results

from agentloop import (
    Agent,
    Allow,
    ApprovalRequired,
    Ask,
    Deny,
    Transcript,
    current_call,
    hookimpl,
    tool,
)
from agentloop.errors import ConfigurationError, StoreError
from agentloop.testing import MODES, FakeClient, call
from agentloop.transcript import NEVER_RAN, OUTCOME_UNKNOWN, ToolCallPart


def look(deps) -> str:
    deps.append(current_call().call_id)
    return "ok"


refund = tool(look, name="refund", needs_approval=True)

LOOK = ToolCallPart(id="look", tool_name="look")
FIRST = ToolCallPart(id="first", tool_name="refund")
SECOND = ToolCallPart(id="second", tool_name="refund")


class Verdict:
    def __init__(self, verdict):
        self.verdict = verdict

    @hookimpl
    def before_tool(self):
        return self.verdict


class Desk:
    """Runs each step on a new agent, from what the step before saved as JSON or in the store."""

    def __init__(self, mode, store):
        self.mode, self.store, self.ran = mode, store, []

    def run(self, start, *replies, **options):
        agent = Agent([look, refund], client=FakeClient(*replies), deps=self.ran, store=self.store)
        return self.mode.run(agent, start, conversation_id="order", **options)

    def pause(self, *calls, start="Refund it.", **options):
        with pytest.raises(ApprovalRequired) as caught:
            self.run(start, calls, **options)
        self._json = caught.value.transcript.model_dump_json()
        return caught.value

    def saved(self):
        return Transcript() if self.store else Transcript.model_validate_json(self._json)

    def decide(self, decisions, **options):
        return self.run(self.saved(), "Done.", decisions=decisions, **options)


@pytest.fixture
def store(tmp_path):
    with SQLiteStore(tmp_path / "agent.db") as opened:
        yield opened


@pytest.fixture(params=["json", "store"])
def desk(request, mode):
    return Desk(mode, request.getfixturevalue("store") if request.param == "store" else None)


def test_no_call_of_the_batch_starts_until_it_is_approved(desk):
    pause = desk.pause(LOOK, FIRST)
    assert (desk.ran, pause.calls) == ([], (FIRST,))
    assert pause.summary.status == "awaiting_approval"
    assert pause.transcript.pending_tool_calls() == [LOOK, FIRST]

    result = desk.decide({"first": True})
    assert sorted(desk.ran) == ["first", "look"]
    assert [answer.call_id for answer in results(result.transcript)] == ["look", "first"]
    assert (result.text, result.summary.iterations) == ("Done.", 1)


@pytest.mark.parametrize(
    ("decision", "told"), [(False, "no reason"), (Deny("Too much."), "Too much.")]
)
def test_the_model_is_told_of_a_refusal_and_the_other_calls_run(desk, decision, told):
    desk.pause(FIRST, LOOK)
    refusal, _ = results(desk.decide({"first": decision}).transcript)
    assert refusal.is_error
    assert told in refusal.content
    assert desk.ran == ["look"]


@pytest.mark.parametrize("decision", [True, False])
def test_a_call_with_no_decision_stays_waiting(desk, decision):
    desk.pause(FIRST, LOOK, SECOND)
    assert desk.pause(start=desk.saved()).calls == (FIRST, SECOND)
    assert desk.pause(start=desk.saved(), decisions={"second": decision}).calls == (FIRST,)
    assert desk.ran == ["second"] * decision

    result = desk.decide({"first": True})
    assert sorted(desk.ran) == ["first", "look"] + ["second"] * decision
    assert [answer.call_id for answer in results(result.transcript)] == ["first", "look", "second"]


@pytest.mark.parametrize(
    ("decisions", "complaint"),
    [({"first": True, "frist": True}, "No call 'frist'.*first"), ({"first": "no"}, "True, False")],
)
def test_a_wrong_decision_runs_nothing_and_loses_nothing(desk, decisions, complaint):
    desk.pause(FIRST)
    with pytest.raises(ConfigurationError, match=complaint):
        desk.decide(decisions)
    assert desk.ran == []
    if desk.store:
        assert [info.status for info in desk.store.conversations()] == ["awaiting_approval"]
    assert desk.decide({"first": True}).text == "Done."


def test_a_decision_sent_twice_runs_the_call_once(desk):
    desk.pause(FIRST, SECOND)
    desk.pause(start=desk.saved(), decisions={"first": True})
    with pytest.raises(ConfigurationError, match="No call 'first' is waiting"):
        desk.decide({"first": True})
    assert desk.ran == ["first"]


def test_an_approval_does_not_cover_a_later_call_with_the_same_id(desk):
    desk.pause(FIRST)
    (later,) = desk.pause(FIRST, start=desk.saved(), decisions={"first": True}).calls
    assert later.id != "first"
    assert desk.ran == ["first"]


def test_a_hook_can_ask_and_a_decision_answers_it(desk):
    assert desk.pause(LOOK, hooks=[Verdict(Ask())]).calls == (LOOK,)
    desk.decide({"look": True}, hooks=[Verdict(Ask())])
    assert desk.ran == ["look"]


def test_a_hook_cannot_waive_approval_but_can_overrule_it(desk):
    desk.pause(FIRST, hooks=[Verdict(Allow())])
    result = desk.decide({"first": True}, hooks=[Verdict(Deny("Frozen."))])
    assert "Frozen." in results(result.transcript)[0].content
    assert desk.ran == []


def test_nobody_is_asked_to_approve_invalid_arguments(desk):
    result = desk.run("Refund it.", call("refund", extra=1), "Sorry.")
    assert results(result.transcript)[0].is_error
    assert desk.ran == []


def test_a_new_message_gives_up_the_waiting_calls(desk):
    desk.pause(FIRST)
    start = "Never mind." if desk.store else desk.saved()
    if not desk.store:
        start.add_user_message("Never mind.")
    result = desk.run(start, "All right.")
    assert [answer.content for answer in results(result.transcript)] == [NEVER_RAN]
    assert desk.ran == []


def test_a_pause_is_plain_data_that_crosses_process_pools(mode):
    pause = Desk(mode, None).pause(FIRST)
    assert json.loads(pause.transcript.model_dump_json()) == pause.transcript.model_dump(
        mode="json"
    )
    copy = pickle.loads(pickle.dumps(pause))
    assert (copy.calls, copy.transcript) == (pause.calls, pause.transcript)


def test_the_store_refuses_a_saved_transcript_that_was_already_resumed(mode, store):
    desk = Desk(mode, store)
    saved = desk.pause(FIRST).transcript.model_dump_json()
    desk.run(Transcript.model_validate_json(saved), "Done.", decisions={"first": True})
    with pytest.raises(StoreError, match="has moved on"):
        desk.run(Transcript.model_validate_json(saved), "Done.", decisions={"first": True})
    assert desk.ran == ["first"]
    assert [info.status for info in store.conversations()] == ["completed"]


def test_with_a_store_a_decision_must_name_its_conversation(mode, store):
    desk = Desk(mode, store)
    transcript = desk.pause(FIRST).transcript
    agent = Agent([refund], client=FakeClient("Done."), deps=desk.ran, store=store)
    with pytest.raises(ConfigurationError, match="conversation_id"):
        mode.run(agent, transcript.fork(), decisions={"first": True})
    assert desk.ran == []
    mode.run(agent, transcript, decisions={"first": True})  # it knows its own id
    assert desk.ran == ["first"]
    assert [info.status for info in store.conversations()] == ["completed"]


@pytest.mark.parametrize("idempotent", [False, True])
def test_an_interrupted_call_learns_of_it_and_repeats_only_if_idempotent(idempotent):
    keys, began, noticed = [], threading.Event(), threading.Event()

    @tool(needs_approval=True, idempotent=idempotent)
    def refund() -> str:
        keys.append(current_call().call_id)
        if not began.is_set():
            began.set()
            while not current_call().cancelled:
                noticed.wait(0.001)
            noticed.set()
        return "ok"

    async def cancel_once_begun():
        task = asyncio.create_task(agent.aconverse(transcript, decisions={"first": True}))
        await asyncio.to_thread(began.wait)
        task.cancel()
        await task

    agent = Agent([refund], client=FakeClient(FIRST, "Done."))
    with pytest.raises(ApprovalRequired) as caught:
        agent.run("Refund it.")
    transcript = caught.value.transcript
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel_once_begun())
    assert noticed.wait(30)

    (answer,) = results(
        agent.converse(Transcript.model_validate_json(transcript.model_dump_json()))
    )
    assert (keys, answer.content) == (
        (["first"] * 2, "ok") if idempotent else (["first"], OUTCOME_UNKNOWN)
    )


APPROVER = """
import sys
from agentloop import Agent, AgentLoopError, Transcript, current_call, tool
from agentloop.testing import FakeClient
from agentloop_sqlite import SQLiteStore

@tool(needs_approval=True)
def refund() -> str:
    print("refunded", current_call().call_id)
    return "ok"

store = SQLiteStore(sys.argv[1]) if sys.argv[1:] else None
agent = Agent([refund], client=FakeClient("Done."), store=store)
print("ready", flush=True)
transcript = Transcript.model_validate_json(sys.stdin.read())
try:
    agent.converse(transcript, conversation_id="order", decisions={"first": True})
except AgentLoopError as error:
    print(type(error).__name__)
"""


def approve_in_processes(number, transcript, *arguments):
    """What each process printed. All of them start their runs together."""
    command = [sys.executable, "-c", APPROVER, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        processes = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(number)]
        for process in processes:
            assert process.stdout.readline() == "ready\n"
            process.stdin.write(transcript.model_dump_json())
        for process in processes:
            process.stdin.close()
        return sorted(process.stdout.read().strip() for process in processes)


def test_another_process_resumes_from_json():
    transcript = Desk(MODES[0], None).pause(FIRST).transcript
    assert approve_in_processes(1, transcript) == ["refunded first"]


def test_of_two_processes_that_approve_at_once_only_one_runs_the_call(store):
    Desk(MODES[0], store).pause(FIRST)
    loser, winner = approve_in_processes(2, Transcript(), store.path)
    assert winner == "refunded first"
    assert loser in ("ConversationBusy", "ConfigurationError")
    assert [answer.content for answer in results(store.load("order"))] == ["ok"]
    assert [info.status for info in store.conversations()] == ["completed"]


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(("decision", "ran"), [(True, ["first"]), (False, [])])
def test_an_approval_is_not_spent_while_its_tool_is_missing(mode, is_nested, decision, ran):
    class Source(list):
        def current_tools(self):
            return self

    source, deps = Source([refund]), []
    agent = Agent([source], client=FakeClient(FIRST, "Done."), name="clerk")
    if is_nested:
        client = FakeClient(call("clerk", task="Refund."), "Done.")
        agent = Agent([agent.as_tool("Refunds.")], client=client)
    with pytest.raises(ApprovalRequired) as paused:
        mode.run(agent, deps=deps)
    transcript = paused.value.transcript
    source.clear()
    with pytest.raises(ConfigurationError, match="no tool 'refund' now"):
        mode.run(agent, transcript, deps=deps, decisions={"first": True})
    assert [each.id for each in transcript.waiting_calls()] == ["first"]
    source += [refund] * decision
    assert mode.run(agent, transcript, deps=deps, decisions={"first": decision}).text == "Done."
    assert deps == ran
