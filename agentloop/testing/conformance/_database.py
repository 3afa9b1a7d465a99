"""The checks for a store that has all the methods of `DatabaseStore`."""

# ruff: noqa: S101

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from multiprocessing.connection import Connection
from threading import Event
from typing import TYPE_CHECKING, Any

import pytest

from agentloop.agent import Agent
from agentloop.decisions import Deny
from agentloop.errors import (
    AgentLoopError,
    ApprovalRequired,
    AuthError,
    Blocked,
    ConfigurationError,
    ConversationBusy,
    RunCancelled,
    RunEnded,
    TranscriptError,
)
from agentloop.hooks import hookimpl
from agentloop.store import ConversationInfo, ConversationNotFound
from agentloop.testing._fake import FakeClient, call
from agentloop.testing._modes import MODES, Mode
from agentloop.testing.conformance._claims import (
    AWKWARD_TEXT,
    HELLO,
    TIMEOUT_SECONDS,
    Opener,
    StoreConformance,
    check_replay,
    context_of,
    every_kind_of_entry,
    in_another_process,
    next_from,
    release,
)
from agentloop.tools import tool
from agentloop.transcript import Message, Transcript

if TYPE_CHECKING:
    from agentloop.store.database import DatabaseStore


class Censor:
    """Denies a message that is rude, and takes the secret out of any other."""

    @hookimpl
    def before_prompt(self, message: Message) -> Message | Deny:
        """The reason quotes the message, as a careless guard's would."""
        if "rude" in message.text:
            return Deny(f"{message.text!r} is rude.")
        return Message.from_prompt(message.text.replace("secret", "***"), id=message.id)


def _say_hello(store: Any, conversation_id: str, **options: Any) -> None:
    agent = Agent(client=FakeClient("Hi."), store=store)
    agent.run("Hello", conversation_id=conversation_id, **options)


def _ids(listed: Iterable[ConversationInfo]) -> list[str]:
    return [info.id for info in listed]


def _run_until_told(opener: Opener, pipe: Connection) -> None:
    def wait() -> None:
        pipe.send("holding")
        pipe.recv()

    client = FakeClient(call("wait"), "Done.")
    agent = Agent([wait], client=client, store=opener(), hooks=[Censor()])
    try:
        pipe.send(agent.run("Hello", conversation_id="c"))
    except AgentLoopError as error:
        pipe.send(type(error).__name__)


class DatabaseStoreConformance(StoreConformance):
    """The same, for a store that also lists, loads, follows, deletes, sends and cancels."""

    def test_a_conversation_is_loaded_with_each_summary(
        self, store: "DatabaseStore", other: "DatabaseStore"
    ) -> None:
        """The summaries come oldest first."""
        agent = Agent(client=FakeClient("Hi.", "Bye."), store=store)
        first, second = (agent.run_result(text, conversation_id="c") for text in ("Hello", "Bye"))
        assert "c" in other
        assert other.load("c") == second.transcript
        assert other.summaries("c") == [first.summary, second.summary]

    def test_a_live_run_can_be_followed(
        self, store: "DatabaseStore", other: "DatabaseStore"
    ) -> None:
        """From any count, also one in the middle of an append."""
        claim, changes = store.claim(context_of()), every_kind_of_entry()
        claim.append(changes[:5])
        assert (other.entries("c"), other.info("c").status) == (changes[:5], "running")
        assert other.summaries("c") == []
        claim.append(changes[5:])
        for count in range(len(changes) + 2):
            assert other.entries("c", after=count) == changes[count:]
        check_replay(other.load("c"), changes)
        release(claim)
        assert other.info("c").status == "completed"

    def test_a_listing_describes_and_filters(self, store: "DatabaseStore") -> None:
        """A later run that names no correlation id or parent leaves them as they were."""
        client = FakeClient("Hi.", AuthError("No."), "Hi.", "Again.")
        agent = Agent(client=client, store=store, name=AWKWARD_TEXT)
        agent.run("Hello", conversation_id="a", correlation_id=AWKWARD_TEXT, parent_id="p\0")
        with pytest.raises(AuthError):
            agent.run("Hello", conversation_id="b", correlation_id=AWKWARD_TEXT)
        for name in "ca":
            agent.run("Hello", conversation_id=name)
        assert _ids(store.conversations()) == ["c", "b", "a"]
        assert _ids(store.conversations(correlation_id=AWKWARD_TEXT)) == ["b", "a"]
        assert _ids(store.conversations(status="provider_error")) == ["b"]
        (info,) = store.conversations(correlation_id=AWKWARD_TEXT, status="completed")
        assert info == store.info("a")
        assert (info.id, info.parent_id, info.agent_name) == ("a", "p\0", AWKWARD_TEXT)
        assert (info.provider, info.model) == ("fake", "fake-model")
        assert datetime.now(UTC) - timedelta(minutes=5) < info.created_at < info.updated_at
        with pytest.raises(ConfigurationError, match="completed"):
            store.conversations(status="done")

    def test_a_listing_filters_by_the_beginning_of_the_id(self, store: "DatabaseStore") -> None:
        """No character of the prefix is a wildcard, and case counts."""
        names = ["a", "a%", "a_1", "A_2", "ab", "a\U0010ffff", "b", f"{AWKWARD_TEXT}."]
        for name in names:
            _say_hello(store, name)
        for prefix in "", "a", "a%", "a_", "c", AWKWARD_TEXT:
            expected = [name for name in reversed(names) if name.startswith(prefix)]
            assert _ids(store.conversations(id_prefix=prefix)) == expected

    def test_after_a_handoff_a_listing_names_the_model_that_answers(
        self, store: "DatabaseStore"
    ) -> None:
        """The agent stays the one to run, and a sub-agent's model does not count."""
        listed: list[str] = []
        look = tool(lambda: listed.append(store.info("c").model), name="look")
        clerk = Agent(client=FakeClient("Found.", model="tiny"), name="clerk")
        replies = call("clerk", task="Find."), call("look"), "Paid.", AuthError("No.")
        client = FakeClient(*replies, model="large")
        billing = Agent([clerk.as_tool("Finds."), look], client=client, name="billing")
        tools = [billing.as_handoff("Invoices.")]
        triage = Agent(tools, client=FakeClient(call("billing")), store=store, name="triage")
        triage.run("Hello", conversation_id="c")
        with pytest.raises(AuthError):
            triage.run("Again", conversation_id="c")
        info = store.info("c")
        assert (listed, info.model, info.agent_name) == (["large"], "large", "triage")

    def test_pages_skip_nothing_while_conversations_are_deleted(
        self, store: "DatabaseStore"
    ) -> None:
        """Even the one that a page ends with."""
        for name in "abcde":
            _say_hello(store, name)
        pages, last = [], None
        while page := store.conversations(limit=2, before=last):
            pages.append(_ids(page))
            store.delete((last := page[-1]).id)
        assert pages == [["e", "d"], ["c", "b"], ["a"]]

    def test_a_mistyped_id_leaves_nothing_behind(self, store: "DatabaseStore") -> None:
        """Not even for a conversation that gets the id later."""
        agent = Agent(client=FakeClient(), store=store, name="lost")
        with pytest.raises(TranscriptError, match="nothing is stored"):
            agent.converse(Transcript(), conversation_id="typo")
        assert (store.conversations(), "typo" in store) == ([], False)
        for method in store.load, store.entries, store.info, store.summaries, store.delete:
            with pytest.raises(ConversationNotFound, match="'typo'"):
                method("typo")
        _say_hello(store, "typo")
        assert (store.info("typo").agent_name, len(store.summaries("typo"))) == (None, 1)

    def test_a_refused_resume_leaves_the_listing_as_it_was(self, store: "DatabaseStore") -> None:
        """Or a waiting approval would be hidden, and the wrong agent would recover the rest."""
        refund = tool(lambda: "Refunded.", name="refund", needs_approval=True)
        owner = Agent([refund], client=FakeClient(call("refund")), store=store, name="owner")
        with pytest.raises(ApprovalRequired):
            owner.run("Refund me.", conversation_id="c")
        before = store.info("c").model_dump(exclude={"updated_at"})
        stranger = Agent(client=FakeClient(model="new"), store=store, name="new", hooks=[Censor()])
        with pytest.raises(AgentLoopError, match="typo"):
            stranger.converse(Transcript(), conversation_id="c", decisions={"typo": True})
        with pytest.raises(Blocked):
            stranger.run("rude", conversation_id="c", correlation_id="new")
        assert store.info("c").model_dump(exclude={"updated_at"}) == before
        assert (before["status"], before["agent_name"]) == ("awaiting_approval", "owner")

    def test_deleting_takes_the_sub_agents_too_or_nothing(self, store: "DatabaseStore") -> None:
        """A conversation that was begun elsewhere does not become a sub-agent's by being asked."""
        _say_hello(store, "shared")
        for name, parent in ("lead", None), ("a", "lead"), ("b", "a"), ("shared", "lead"):
            _say_hello(store, name, parent_id=parent)
        claim = store.claim(context_of("b"))
        with pytest.raises(ConversationBusy, match="'b'"):
            store.delete("lead")
        assert len(store.conversations()) == 4
        release(claim, "b")
        store.delete("lead")
        assert _ids(store.conversations()) == ["shared"]
        _say_hello(store, "lead")
        assert (len(store.load("lead").messages), len(store.summaries("lead"))) == (2, 1)

    @pytest.mark.parametrize("mode", MODES, ids=str)
    def test_a_message_is_guarded_and_stored_when_send_returns(
        self, mode: Mode, store: "DatabaseStore", other: "DatabaseStore"
    ) -> None:
        """Through the run's own store object, and through another."""
        waiting, finish = Event(), Event()

        def wait() -> None:
            waiting.set()
            finish.wait(TIMEOUT_SECONDS)

        client = FakeClient(call("wait"), "Done.")
        agent = Agent([wait], client=client, store=store, hooks=[Censor()])
        with ThreadPoolExecutor(1) as pool:
            run = pool.submit(mode.run, agent, conversation_id="c")
            try:
                assert waiting.wait(TIMEOUT_SECONDS)
                for sender in store, other:
                    message_id = sender.send("c", f"secret {AWKWARD_TEXT}")
                    assert other.load("c").inbox[-1].id == message_id
                    with pytest.raises(Blocked) as denied:
                        sender.send("c", "rude")
                    assert denied.value.reason == "'rude' is rude."
                    assert sender.send("c", Message.from_prompt("Again", id=message_id))
            finally:
                finish.set()
        texts = [message.text for message in run.result().transcript.messages[3:]]
        assert texts == [f"*** {AWKWARD_TEXT}", f"*** {AWKWARD_TEXT}", "Done."]

    def test_with_no_live_run_nothing_is_sent_or_cancelled(self, store: "DatabaseStore") -> None:
        """The next run gets neither. A message that is stored already counts as sent."""
        agent = Agent(client=FakeClient("Hi.", "Bye."), store=store)
        agent.run(HELLO, conversation_id="c")
        for name in "c", "unknown":
            assert store.cancel(name) is False
            with pytest.raises(RunEnded):
                store.send(name, "Late")
        assert store.send("c", HELLO) == HELLO.id
        assert len(agent.run_result("Bye", conversation_id="c").transcript.messages) == 4

    def test_another_process_is_steered_and_cancelled(
        self, store: "DatabaseStore", opener: Opener
    ) -> None:
        """The unread message stays for the next run."""
        with in_another_process(_run_until_told, opener) as (_, pipe):
            store.send("c", "My secret")
            assert store.cancel("c") is True
            assert next_from(pipe) == RunCancelled.__name__
        assert store.info("c").status == "cancelled"
        assert [message.text for message in store.load("c").inbox] == ["My ***"]

    def test_a_killed_run_is_interrupted_and_can_be_recovered(
        self, store: "DatabaseStore", opener: Opener
    ) -> None:
        """A message that was sent to it while its claim lasted is refused, and not lost."""
        with in_another_process(_run_until_told, opener):
            assert _ids(store.conversations(status="running")) == ["c"]
            assert store.conversations(status="interrupted") == []
        with pytest.raises(RunEnded):
            store.send("c", "Late")
        assert _ids(store.conversations(status="interrupted")) == ["c"]
        assert store.conversations(status="running") == []
        assert list(Agent(client=FakeClient("Resumed."), store=store).recover()) == ["c"]
        assert [message.text for message in store.load("c").messages[2:]] == ["", "Resumed."]
