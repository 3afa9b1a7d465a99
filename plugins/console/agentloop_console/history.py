"""The commands that look after saved conversations: `runs`, `show` and `delete`."""

from typing import Any

from agentloop.errors import StoreError
from agentloop.store import ConversationInfo
from agentloop.summary import ConversationSummary
from agentloop_console.archive import Archive
from agentloop_console.figures import (
    charges_of,
    dollars,
    pluralize,
    short_id,
    summary_line,
    total_of,
)
from agentloop_console.inputs import read_transcript
from agentloop_console.passages import Passage, passages
from agentloop_console.terminal import as_json, note, one_line, say, table
from agentloop_console.tree import tree_rows

HEADING = ("ID", "UPDATED", "STATUS", "MODEL", "TOKENS", "COST", "PROMPT")
FOLDED_LINES = 10
FOLDED_CHARACTERS = 800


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
        transcript = archive.store.load(conversation.id)
        sums = total_of(charges_of(transcript, archive.store.summaries(conversation.id)))
    except StoreError as error:
        note(f"Warning: {error}", fg="yellow")
        return dict.fromkeys(("tokens", "cost_usd", "prompt"))
    texts = [
        part.text
        for first in transcript.messages[:1]
        for part in first.content
        if part.type == "text"
    ]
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


def show(*, id: str, store: str | None, full: bool, json: bool) -> None:
    """Print a conversation."""
    summaries: list[ConversationSummary] = []
    if (transcript := read_transcript(id)) is None:
        with Archive(store) as archive:
            id = archive.find(id).id
            transcript, summaries = archive.store.load(id), archive.store.summaries(id)
    if json:
        say(as_json(transcript.model_dump(mode="json")))
        return
    for passage in passages(transcript):
        _print_passage(passage, fold=passage.is_result and not full)
    for row in (tree := tree_rows(transcript)):
        say(row.branches + one_line(row.name), bold=True, nl=False)
        say(f"  {one_line(row.facts)}".rstrip(), dim=True)
    if tree and summaries:
        say()
    for summary in summaries:
        say(one_line(summary_line([summary])), dim=True)


def _print_passage(passage: Passage, *, fold: bool) -> None:
    margin, text = "│ " * passage.depth, passage.text.rstrip()
    shown = "\n".join(text[:FOLDED_CHARACTERS].split("\n")[:FOLDED_LINES]) if fold else text
    say(margin, nl=False)
    say(one_line(passage.label), bold=True, fg="cyan" if passage.label == "user" else None)
    if shown:
        # Indented, so that no text can pass for a label, or for a sub-agent's margin.
        say("\n".join(f"{margin}  {line}".rstrip() for line in shown.split("\n")))
    if hidden := len(text) - len(shown):
        say(f"{margin}... {pluralize(hidden, 'more character')}: --full shows all", dim=True)
    say(margin.rstrip())


def delete(*, id: str, store: str | None) -> None:
    """Erase a conversation."""
    with Archive(store) as archive:
        id = archive.find(id).id
        archive.delete(id)
    note(f"Deleted {one_line(id)}.")
