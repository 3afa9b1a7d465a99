"""The commands that look after saved conversations: `runs`, `show` and `delete`."""

import textwrap
from typing import Any

from agentloop.errors import StoreError
from agentloop.store import ConversationInfo
from agentloop.summary import ConversationSummary
from agentloop_console.archive import Archive
from agentloop_console.figures import dollars, short_id, summary_line, total
from agentloop_console.inputs import read_transcript
from agentloop_console.passages import passages
from agentloop_console.terminal import as_json, note, one_line, say, table

HEADING = ("ID", "UPDATED", "STATUS", "MODEL", "TOKENS", "COST", "PROMPT")


def runs(*, store: str | None, limit: int, json: bool, **filters: str | None) -> None:
    """List conversations."""
    with Archive(store) as archive:
        found = archive.store.conversations(
            limit=limit, status=filters["status"], correlation_id=filters["correlation_id"]
        )
        rows = [(each, _facts(archive, each)) for each in found]
    if json:
        say(as_json([each.model_dump(mode="json") | facts for each, facts in rows]))
    elif rows:
        table([HEADING, *(_cells(*row) for row in rows)])
    else:
        note("No conversations found. agentloop run and agentloop chat save theirs here.")


def _facts(archive: Archive, conversation: ConversationInfo) -> dict[str, Any]:
    try:
        sums = total(archive.store.summaries(conversation.id))
        messages = archive.store.load(conversation.id).messages
    except StoreError as error:
        note(f"Warning: {error}", fg="yellow")
        return dict.fromkeys(("tokens", "cost_usd", "prompt"))
    texts = [part.text for first in messages[:1] for part in first.content if part.type == "text"]
    return {
        "tokens": sums.usage.total_tokens,
        "cost_usd": None if sums.unpriced else sums.usd,
        "prompt": texts[-1][:200] if texts else "",
    }


def _cells(conversation: ConversationInfo, facts: dict[str, Any]) -> tuple[str, ...]:
    return (
        short_id(conversation.id),
        f"{conversation.updated_at.astimezone():%Y-%m-%d %H:%M}",
        conversation.status,
        one_line(f"{conversation.provider}:{conversation.model}", 36),
        "-" if facts["tokens"] is None else f"{facts['tokens']:,}",
        dollars(facts["cost_usd"]),
        one_line(facts["prompt"] or "", 40),
    )


def show(*, id: str, store: str | None, json: bool) -> None:
    """Print a conversation."""
    summaries: list[ConversationSummary] = []
    if (transcript := read_transcript(id)) is None:
        with Archive(store) as archive:
            id = archive.find(id).id
            transcript, summaries = archive.store.load(id), archive.store.summaries(id)
    if json:
        say(as_json(transcript.model_dump(mode="json")))
        return
    for label, text in passages(transcript):
        say(one_line(label), bold=True, fg="cyan" if label == "user" else None)
        # Indented, so that no text can pass for a label.
        say(f"{textwrap.indent(text.rstrip(), '  ')}\n")
    for summary in summaries:
        say(one_line(summary_line([summary])), dim=True)


def delete(*, id: str, store: str | None) -> None:
    """Erase a conversation."""
    with Archive(store) as archive:
        id = archive.find(id).id
        archive.delete(id)
    note(f"Deleted {one_line(id)}.")
