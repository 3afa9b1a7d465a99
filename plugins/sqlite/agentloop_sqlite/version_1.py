"""Gives a conversation of schema version 1 the entries that that version did not record."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import suppress

from pydantic import ValidationError

from agentloop.provider import Usage
from agentloop.summary import ConversationSummary
from agentloop.transcript import (
    BudgetStart,
    CallState,
    Charge,
    Entry,
    Identity,
    Message,
    ToolStart,
    Transcript,
    load_entry,
)


def implied_entries(
    row: sqlite3.Row, stored: Sequence[str], stored_summaries: Sequence[str]
) -> list[Entry]:
    """Who the conversation is, what it has spent, and which of its calls wait."""
    summaries = []
    for body in stored_summaries:
        with suppress(ValidationError):  # a damaged summary must not cost the conversation
            summaries.append(ConversationSummary.model_validate_json(body))
    entries: list[Entry] = [
        Identity(
            conversation_id=row["id"], agent_name=row["agent_name"], parent_id=row["parent_id"]
        )
    ]
    for summary in summaries:
        entries += _charges(summary)
        if summary.iterations and summary.status != "awaiting_approval":
            entries.append(BudgetStart())  # only an approval carries a run's spending over
    has_waited = any(summary.status == "awaiting_approval" for summary in summaries)
    return [*entries, *_pauses(stored, has_waited)]


def _charges(summary: ConversationSummary) -> Iterator[Charge]:
    """The run's own use, and its sub-agents', whose tokens a summary has only as one sum."""
    own = Charge(
        provider=summary.provider,
        model=summary.model,
        usage=summary.usage,
        estimated_cost_usd=summary.estimated_cost_usd,
    )
    if summary.usage.total_tokens or own.usd:
        yield own
    if (tokens := summary.spent.tokens - summary.usage.total_tokens) > 0:
        usd = None if summary.spent.usd is None else max(summary.spent.usd - (own.usd or 0), 0)
        rest = {"usage": Usage(input_tokens=tokens), "estimated_cost_usd": usd, "sub_agent": True}
        yield own.model_copy(update=rest)


def _pauses(stored: Sequence[str], has_waited: bool) -> list[CallState]:
    """A call whose start was withdrawn had been allowed, unless a later run asked again."""
    transcript, allowed = Transcript(), set[str]()
    for entry in map(load_entry, stored):
        transcript.apply(entry)
        if isinstance(entry, Message):
            allowed.clear()
        elif isinstance(entry, ToolStart) and not has_waited:
            allowed.add(entry.call_id)
    return [pause for pause in transcript.version_1_pauses() if pause.call_id not in allowed]
