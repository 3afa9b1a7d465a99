"""Steering, cancelling and watching a run that is under way, and a run whose reader is gone."""

import asyncio
import threading
import time

import pytest
from agentloop_sqlite import SQLiteStore
from scenes import Summaries, add, hook, reply, saved

from agentloop import Agent, Deny, Limiter, Transcript, current_call, events, tool
from agentloop.client import Client
from agentloop.errors import (
    Blocked,
    LoopBudgetExceeded,
    ProviderTimeout,
    RunCancelled,
    RunEnded,
    TranscriptError,
)
from agentloop.testing import FakeClient, call
from agentloop.transcript import Message

both_kinds = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


def read(agent, is_async, react, start="Go", **options):
    """Stream a run, and call `react(stream, event)` for each event. Returns the stream."""
    if not is_async:
        with agent.stream(start, **options) as stream:
            for event in stream:
                react(stream, event)
        return stream

    async def main():
        async with agent.astream(start, **options) as stream:
            async for event in stream:
                react(stream, event)
        return stream

    return asyncio.run(main())


def texts(transcript):
    return [message.text for message in transcript.messages if message.text]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Stalling(Client):
    """Writes the start of a reply, and then nothing."""

    name = model = "stalling"
    offline = True

    async def exchange(self, request, call):
        yield events.UsageReported(self.name, self.model, reply("x").usage)
        yield events.TextDelta("Once upon")
        await call.sleep_until(call.deadline)
        raise ProviderTimeout("Too late.")


@both_kinds
def test_a_message_is_stored_at_once_and_read_even_after_the_answer(is_async, tmp_path):
    read_back = []

    def react(stream, event):
        if isinstance(event, events.ResponseReceived) and event.response.text == "One.":
            stream.send("And another.")
            assert [message.text for message in store.load("c").inbox] == ["And another."]
        elif isinstance(event, events.MessageRead):
            read_back.append(event.message.text)

    with SQLiteStore(tmp_path / "a.db") as store:
        agent = Agent(client=FakeClient("One.", "Two."), store=store)
        stream = read(agent, is_async, react, conversation_id="c")
        assert texts(store.load("c")) == ["Go", "One.", "And another.", "Two."]
    assert (read_back, stream.summary.steering_messages) == (["And another."], 1)
    with pytest.raises(RunEnded):
        stream.send("Too late.")


def test_a_message_can_be_sent_before_the_first_event_is_read():
    async def guard(message):
        return Deny() if "rude" in message.text else None

    async def main():
        async with agent.astream("Go") as stream:
            stream.send("Half.")
            await stream.asend("Or less.")
            with pytest.raises(Blocked):
                await stream.asend("rude")
            return await stream.finish()

    agent = Agent(client=FakeClient("Done.", "Done."), hooks=[hook(before_prompt=guard)])
    assert texts(asyncio.run(main()).transcript) == ["Go", "Half.", "Or less.", "Done."]
    with agent.stream("Go") as stream:
        stream.send("Half.")
        list(stream)
    assert texts(stream.transcript) == ["Go", "Half.", "Done."]


@both_kinds
def test_a_message_waits_behind_a_pause_for_the_next_run(is_async):
    wanted, runs = call("add", a=1, b=1), []
    agent = Agent([tool(add, needs_approval=True)], client=FakeClient(wanted, "Done."))

    def react(stream, event):
        if isinstance(event, events.ResponseReceived):
            runs.append(stream)
            for _ in range(2):
                stream.send(Message.from_prompt("Quickly.", id="once"))

    with pytest.raises(Exception, match="wait for approval"):
        read(agent, is_async, react)
    transcript = agent.converse(saved(runs[0].transcript), decisions={wanted.id: True})
    assert texts(transcript) == ["Go", "Quickly.", "Done."]


@both_kinds
def test_a_cancel_from_another_thread_keeps_what_was_read_and_counts_it(is_async):
    def react(stream, event):
        if isinstance(event, events.TextDelta):
            threading.Timer(0.01, stream.cancel).start()

    with pytest.raises(RunCancelled) as caught:
        read(Agent(client=Stalling()), is_async, react)
    summary, transcript = caught.value.summary, saved(caught.value.transcript)
    assert (summary.status, summary.usage.total_tokens) == ("cancelled", 15)
    assert (transcript.messages[-1].text, transcript.messages[-1].interrupted) == (
        "Once upon",
        True,
    )
    assert (
        Agent(client=FakeClient("Once upon a time."))
        .converse_result(transcript)
        .text.endswith("time.")
    )
    assert [message.written_by_user for message in transcript.messages] == [
        True,
        False,
        False,
        False,
    ]


@pytest.mark.parametrize("reason", ["deadline_exceeded", "cancelled"])
@both_kinds
def test_a_run_ends_and_lets_go_although_nobody_reads_on(is_async, reason, tmp_path):
    summaries, limiter = Summaries(), Limiter(concurrent=1)

    async def leave_it(stream):
        await anext(event async for event in stream if isinstance(event, events.TextDelta))
        if reason == "cancelled":
            stream.cancel()
        await asyncio.to_thread(eventually, lambda: summaries)

    with SQLiteStore(tmp_path / "a.db") as store:
        seconds = 600 if reason == "cancelled" else 1
        agent = Agent(
            client=limiter.wrap(Stalling()),
            store=store,
            hooks=[summaries],
            deadline_seconds=seconds,
        )
        if is_async:
            asyncio.run(leave_it(agent.astream("Go")))
        else:
            stream = agent.stream("Go")
            next(event for event in stream if isinstance(event, events.TextDelta))
            if reason == "cancelled":
                stream.cancel()
            eventually(lambda: summaries)
            with pytest.raises((LoopBudgetExceeded, RunCancelled)):
                list(stream)
        assert [info.status for info in store.conversations()] == [reason]
    assert asyncio.run(Agent(client=limiter.wrap(FakeClient("Free."))).arun("Go")) == "Free."


@both_kinds
def test_progress_arrives_while_the_tool_is_at_work(is_async):
    heard, seen = threading.Event(), []

    def build() -> bool:
        current_call().emit({"line": 1})
        return heard.wait(20)

    def react(stream, event):
        if isinstance(event, events.ToolProgress):
            heard.set()

    watcher = hook(on_tool_progress=lambda call, data: seen.append((call.tool_name, data)))
    agent = Agent([build], client=FakeClient(call("build"), "Done."), hooks=[watcher])
    transcript = read(agent, is_async, react).transcript
    assert transcript.messages[2].tool_results[0].content == "true"
    assert seen == [("build", {"line": 1})]


@both_kinds
def test_a_slow_reader_holds_a_sync_tool_back_and_loses_nothing(is_async):
    emitted, lead = [0], []

    def flood() -> None:
        for _ in range(100):
            current_call().emit("x" * 1_000_000)
            emitted[0] += 1

    def react(stream, event):
        if isinstance(event, events.ToolProgress):
            time.sleep(0.002)
            lead.append(emitted[0] - len(lead))

    read(Agent([flood], client=FakeClient(call("flood"), "Done.")), is_async, react)
    assert (len(lead), max(lead) <= 20) == (100, True)


def test_an_async_tool_cannot_be_held_back_so_its_backlog_is_bounded(caplog):
    async def flood() -> None:
        for _ in range(100):
            current_call().emit("x" * 1_000_000)

    seen = []
    read(
        Agent([flood], client=FakeClient(call("flood"), "Done.")), True, lambda _, e: seen.append(e)
    )
    assert sum(isinstance(event, events.ToolProgress) for event in seen) == 16
    assert "progress was dropped" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.add_user_message("More"),
        lambda t: t.messages.append(t.messages[0]),
        lambda t: t.messages.clear(),
    ],
)
def test_a_transcript_cannot_be_changed_during_its_run(mode, change):
    transcript = Transcript()
    transcript.add_user_message("Go")
    agent = Agent(client=FakeClient(lambda _: change(transcript) or "One.", "One."))
    with pytest.raises(TranscriptError, match="send"):
        mode.run(agent, transcript)
    assert texts(mode.run(agent, transcript).transcript) == ["Go", "One."]


def test_a_transcript_cannot_be_given_to_two_runs_at_once(mode):
    agent = Agent(client=FakeClient("One."))
    with agent.stream("Go") as stream:
        with pytest.raises(TranscriptError, match="A run is using"):
            mode.run(agent, stream.transcript)
        list(stream)
    assert texts(stream.transcript) == ["Go", "One."]


def test_an_async_end_hook_finishes_after_a_deadline_and_by_the_close(monkeypatch, caplog):
    billed = []

    async def bill(summary):
        await asyncio.sleep(0.3)
        billed.append(summary.status)

    async def main(closes):
        agent = Agent(
            client=Stalling(), hooks=[hook(on_conversation_end=bill)], deadline_seconds=0.05
        )
        with pytest.raises(LoopBudgetExceeded):
            await agent.arun("Go", conversation_id="c")
        if closes:
            await agent.aclose()

    asyncio.run(main(closes=False))
    monkeypatch.setattr("agentloop._local.watchers.MAX_WAIT_SECONDS", 0.01)
    asyncio.run(main(closes=True))
    assert (billed, "given up" in caplog.text) == (["deadline_exceeded"] * 2, False)
    asyncio.run(main(closes=False))
    assert "conversation c was given up" in caplog.text


@pytest.mark.parametrize("reads_on", [False, True])
@both_kinds
def test_a_cancel_keeps_just_what_was_read_however_fast_the_reply_came(is_async, reads_on):
    shown, streams = [], []

    def react(stream, event):
        if isinstance(event, events.TextDelta):
            shown.append(event.text)
            streams.append(stream)
            stream.cancel()
            if not reads_on:
                raise RunCancelled

    with pytest.raises(RunCancelled):
        read(Agent(client=FakeClient(["Once ", "upon ", "a time."])), is_async, react)
    last = streams[0].transcript.messages[-1]
    assert (last.text, last.interrupted) == ("".join(shown), True)
    assert streams[0].summary.usage.total_tokens == 15
