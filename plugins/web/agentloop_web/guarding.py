"""Asks the `before_prompt` guards about a user's words that no run is about to check."""

from typing import NamedTuple

from agentloop import Agent, Deny
from agentloop.errors import StoreError
from agentloop.hooks import BeforePrompt
from agentloop.summary import ConversationStatus, ConversationSummary
from agentloop.transcript import Entry, Message, Note, Transcript
from agentloop_web.chats import Chat


class Guarded(NamedTuple):
    """What the guards left of a message.

    Attributes:
        entries: What they spent and noted meanwhile, for the run that follows to store.
    """

    verdict: Message | Deny
    entries: list[Entry]


async def guard(agent: Agent, chat: Chat, history: Transcript, message: Message) -> Guarded:
    """Check a message that would follow `history`. The store is neither claimed nor written."""
    copy = history.working_copy()
    run, runtime = agent.begin_run(
        copy,
        conversation_id=chat.conversation_id,
        correlation_id=chat.user.owner,
        deps=chat.user.deps,
    )

    def summarise(failure: StoreError | None) -> ConversationSummary:
        status = ConversationStatus.COMPLETED
        return run.tally.summary(run.context, status, failure, copy, runtime.now())

    try:
        runtime.hold()
        verdict = await runtime.decide(BeforePrompt(message))
    finally:
        await runtime.close(summarise, patient=True)
    notes = [
        Note(key=key, value=copy.notes.get(key))
        for key in history.notes | copy.notes
        if copy.notes.get(key) != history.notes.get(key)
    ]
    return Guarded(verdict, [*copy.charges[len(history.charges) :], *notes])
