"""The checks that hold for every store: those of `Store` and `Claim`."""

# ruff: noqa: S101

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, ClassVar

import pytest

from agentloop import transcript as entries
from agentloop.agent import Agent
from agentloop.errors import ApprovalRequired, ConversationBusy
from agentloop.provider import Usage
from agentloop.store import Claim, Store
from agentloop.summary import ConversationContext, ConversationStatus, ConversationSummary
from agentloop.testing._fake import FakeClient, call
from agentloop.testing._modes import MODES, Mode
from agentloop.tools import tool
from agentloop.transcript import Entry, Message, ToolCallPart, ToolResultPart, Transcript

Opener = Callable[[], Any]

TIMEOUT_SECONDS = 30.0
AWKWARD_TEXT = "'; DROP TABLE entries; -- \0 \\u0000 \" \n \u2028 \u00e9 \U0001f4e6 %s {}"
HELLO, LATE = Message.from_prompt("Hello", id="hello"), Message.from_prompt("Late", id="late")


def context_of(conversation_id: str = "c") -> ConversationContext:
    """The context of a run of this conversation."""
    return ConversationContext(
        conversation_id=conversation_id, provider="p", model="m", iteration_limit=1
    )


def release(claim: Claim, conversation_id: str = "c") -> None:
    """End a claim as a run that has completed does."""
    context = vars(context_of(conversation_id))
    claim.release(ConversationSummary(**context, status=ConversationStatus.COMPLETED))


def stored_in(store: Store, conversation_id: str = "c") -> Transcript:
    """What the next run would find."""
    claim = store.claim(context_of(conversation_id))
    release(claim, conversation_id)
    return claim.transcript


def every_kind_of_entry() -> list[Entry]:
    """A conversation that ends in the middle of a batch of calls."""
    calls = [ToolCallPart(id=name, tool_name="act", arguments={"n": 2**70}) for name in "abc"]
    return [
        entries.Identity(conversation_id="c", agent_name="lead"),
        Message.from_prompt(AWKWARD_TEXT, metadata={"tab": [1.5, None]}),
        Message(role="assistant", content=(entries.TextPart(text="Cut"),)),
        entries.Retraction(),
        entries.Charge(provider="p", model="m", usage=Usage(input_tokens=7)),
        entries.BudgetStart(),
        entries.Offer(tools=("act",)),
        Message(role="assistant", content=tuple(calls)),
        entries.ToolStart(call_id="a"),
        entries.ToolStart(call_id="b"),
        entries.SubAgentEntry(call_id="b", entry=HELLO),
        ToolResultPart(call_id="a", tool_name="act", content=AWKWARD_TEXT * 5000),
        entries.CallState(call_id="c", waits_for="approval"),
        entries.Handoff(agent="billing", after_messages=4),
        entries.Note(key="cut", value={"at": 2}),
        entries.Queued(message=LATE),
    ]


def check_replay(stored: Transcript, changes: list[Entry]) -> None:
    """Fail unless the entries add up to `stored`. pytest's own diff of it could take minutes."""
    expected = Transcript()
    for entry in changes:
        expected.apply(entry)
    wrong = [name for name, value in expected if getattr(stored, name) != value]
    assert not wrong, f"The stored transcript differs in: {', '.join(wrong)}."


def _hold_and_write_late(opener: Opener, pipe: Connection) -> None:
    claim = opener().claim(context_of())
    claim.append([HELLO])
    pipe.send("holding")
    pipe.recv()
    with suppress(Exception):
        claim.append([LATE])
    pipe.send("done")


def next_from(pipe: Any) -> Any:
    """What the other process says next."""
    assert pipe.poll(TIMEOUT_SECONDS), "The other process did not answer."
    return pipe.recv()


@contextmanager
def in_another_process(
    work: Callable[[Opener, Connection], None], opener: Opener
) -> Iterator[tuple[BaseProcess, Any]]:
    """A process that does `work`, and our end of its pipe, once it has said "holding"."""
    spawning = multiprocessing.get_context("spawn")
    ours, theirs = spawning.Pipe()
    with ours, theirs:
        process = spawning.Process(target=work, args=(opener, theirs))
        process.start()
        try:
            assert next_from(ours) == "holding"
            yield process, ours
        finally:
            process.kill()
            process.join()


def claim_within(store: Store, seconds: float) -> Claim | None:
    """Try for the conversation until it is free or the time is up."""
    give_up_at = time.monotonic() + seconds
    while True:
        with suppress(ConversationBusy):
            return store.claim(context_of())
        if time.monotonic() > give_up_at:
            return None
        time.sleep(0.02)


class StoreConformance:
    """Subclass this under a name that starts with `Test`, and supply the fixture `opener`.

    Attributes:
        lapse_seconds: How long the claim of a dead process lasts. Keep it short for the tests.
    """

    lapse_seconds: ClassVar[float] = 0.0

    @pytest.fixture
    def opener(self) -> Opener:
        """A function that opens the same, new and empty store each time. It must be picklable."""
        raise NotImplementedError("Supply the fixture `opener`, such as partial(MyStore, url).")

    @pytest.fixture
    def store(self, opener: Opener) -> Iterator[Any]:
        """The store. It is closed afterwards, if it has `close`."""
        yield from _opened(opener)

    @pytest.fixture
    def other(self, opener: Opener) -> Iterator[Any]:
        """The same store, as another server would have it."""
        yield from _opened(opener)

    def test_every_kind_of_entry_comes_back_in_order(self, store: Store, other: Store) -> None:
        """Over several appends and claims."""
        changes = every_kind_of_entry()
        for start, end in (0, 5), (5, len(changes)):
            claim = store.claim(context_of())
            check_replay(claim.transcript, changes[:start])
            claim.append(changes[start : start + 1])
            claim.append(changes[start + 1 : end])
            release(claim)
        check_replay(stored_in(other), changes)

    def test_ids_stay_text_and_apart(self, store: Store) -> None:
        """Neither case, trailing spaces nor escapes make two ids one."""
        names = ["c", "C", "c ", "c\0", "c\\u0000", "../c", AWKWARD_TEXT]
        for name in names:
            claim = store.claim(context_of(name))
            claim.append([Message.from_prompt(name)])
            release(claim, name)
        for name in names:
            assert [message.text for message in stored_in(store, name).messages] == [name]

    def test_an_append_stores_all_or_nothing(self, store: Store) -> None:
        """Here the last entry cannot be written as JSON."""
        unwritable: Any = object()
        claim = store.claim(context_of())
        claim.append([HELLO])
        with suppress(Exception):
            claim.append([LATE, entries.Note.model_construct(key="bad", value=unwritable)])
        release(claim)
        assert stored_in(store).messages == [HELLO]

    def test_a_claim_holds_until_it_is_released(self, store: Store, other: Store) -> None:
        """Even while its run writes nothing, as in a long tool call."""
        claim = store.claim(context_of())
        with pytest.raises(ConversationBusy):
            store.claim(context_of())
        assert claim_within(other, 1.5 * self.lapse_seconds) is None
        release(other.claim(context_of("another")), "another")
        release(claim)
        release(other.claim(context_of()))

    def test_a_released_claim_cannot_write(self, store: Store, other: Store) -> None:
        """The store refuses it, even though the conversation has been claimed again."""
        claim = store.claim(context_of())
        claim.append([HELLO])
        release(claim)
        successor = other.claim(context_of())
        with pytest.raises(Exception):  # noqa: B017, PT011
            claim.append([LATE])
        release(successor)
        assert stored_in(other).messages == [HELLO]

    def test_runs_that_race_take_turns(self, store: Store, other: Store) -> None:
        """Each message says how many came before, so a shared claim would repeat a number."""

        def count_up(racer: Store) -> None:
            for _ in range(8):
                claim = claim_within(racer, TIMEOUT_SECONDS)
                assert claim, "The conversation never became free."
                claim.append([Message.from_prompt(str(len(claim.transcript.messages)))])
                release(claim)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(count_up, [store, store, other, other]))
        assert [int(message.text) for message in stored_in(store).messages] == list(range(32))

    def test_a_killed_process_loses_its_claim_and_no_entry(
        self, store: Store, opener: Opener
    ) -> None:
        """What `append` has returned from is stored."""
        with in_another_process(_hold_and_write_late, opener):
            assert claim_within(store, 0) is None
        claim = claim_within(store, 2 * self.lapse_seconds + 2)
        assert claim, "The conversation never became free."
        release(claim)
        assert claim.transcript.messages == [HELLO]

    def test_a_frozen_process_keeps_its_claim_or_cannot_write(
        self, store: Store, opener: Opener
    ) -> None:
        """A lock may outlast the freeze. A lease lapses, and must then fence its holder off."""
        if sys.platform == "win32":
            pytest.skip("Windows has no signal that freezes a process.")
        with in_another_process(_hold_and_write_late, opener) as (process, pipe):
            assert process.pid
            os.kill(process.pid, signal.SIGSTOP)
            successor = claim_within(store, 2 * self.lapse_seconds)
            os.kill(process.pid, signal.SIGCONT)
            pipe.send("write")
            next_from(pipe)
        claim = successor or claim_within(store, 2 * self.lapse_seconds + 2)
        assert claim, "The conversation never became free."
        release(claim)
        assert stored_in(store).messages == ([HELLO] if successor else [HELLO, LATE])

    @pytest.mark.parametrize("mode", MODES, ids=str)
    def test_a_call_waits_for_its_decision_and_runs_once(
        self, mode: Mode, store: Store, other: Store
    ) -> None:
        """The later agents have only the conversation's id, and would not ask for approval."""
        ran: list[str] = []
        careful = tool(lambda: ran.append("careful"), name="refund", needs_approval=True)
        careless = tool(lambda: ran.append("careless"), name="refund")
        first = Agent([careful], client=FakeClient(asked := call("refund")), store=store)
        second = Agent([careless], client=FakeClient("Done."), store=other)
        for agent, start in (first, "Refund me."), (second, Transcript()):
            with pytest.raises(ApprovalRequired):
                mode.run(agent, start, conversation_id="c")
        result = mode.run(second, Transcript(), conversation_id="c", decisions={asked.id: True})
        assert ran == ["careless"]
        assert stored_in(store) == result.transcript
        assert result.transcript.usage.total_tokens == 30


def _opened(opener: Opener) -> Iterator[Any]:
    store = opener()
    yield store
    if hasattr(store, "close"):
        store.close()
