"""The commands that look after saved conversations: `runs`, `show` and `delete`."""

from typing import Any, NamedTuple

from agentloop.errors import StoreError
from agentloop.store import ConversationInfo
from agentloop.summary import ConversationSummary
from agentloop_console.archive import Archive
from agentloop_console.figures import Totals, cost, pluralize, short_id, summary_line, total_of
from agentloop_console.inputs import read_transcript
from agentloop_console.passages import Passage, passages
from agentloop_console.terminal import as_json, note, one_line, say, table
from agentloop_console.tree import tree_rows

HEADING = ("ID", "UPDATED", "STATUS", "MODEL", "TOKENS", "COST", "PROMPT")
FOLDED_LINES = 10
FOLDED_CHARACTERS = 800


class _Listing(NamedTuple):
    """A line of `runs`. A damaged conversation has no totals or prompt."""

    info: ConversationInfo
    totals: Totals | None = None
    prompt: str | None = None

    def as_json(self) -> dict[str, Any]:
        totals = self.totals
        return self.info.model_dump(mode="json") | {
            "tokens": totals.usage.total_tokens if totals else None,
            "cost_usd": totals.usd if totals and not totals.unpriced else None,
            "prompt": self.prompt,
        }

    def cells(self) -> tuple[str, ...]:
        info, totals = self.info, self.totals
        return (
            short_id(info.id),
            f"{info.updated_at.astimezone():%Y-%m-%d %H:%M}",
            info.status,
            one_line(f"{info.provider}:{info.model}", 36),
            f"{totals.usage.total_tokens:,}" if totals else "-",
            cost(totals) if totals else "-",
            one_line(self.prompt or "", 40),
        )


def runs(
    *, store: str | None, limit: int, status: str | None, correlation_id: str | None, json: bool
) -> None:
    """List conversations."""
    with Archive(store) as archive:
        found = archive.store.conversations(
            limit=limit, status=status, correlation_id=correlation_id
        )
        listings = [_listing(archive, each) for each in found]
    if json:
        say(as_json([each.as_json() for each in listings]))
    elif listings:
        table([HEADING, *(each.cells() for each in listings)])
    else:
        note("No conversations found. agentloop run and agentloop chat save theirs here.")


def _listing(archive: Archive, info: ConversationInfo) -> _Listing:
    try:
        transcript = archive.store.load(info.id)
    except StoreError as error:
        note(f"Warning: {error}", fg="yellow")
        return _Listing(info)
    parts = transcript.messages[0].content if transcript.messages else ()
    texts = [part.text for part in parts if part.type == "text"]
    prompt = texts[-1][:200] if texts else ""  # attached text files come before the prompt
    return _Listing(info, total_of(transcript.charges), prompt)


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
