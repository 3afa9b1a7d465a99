"""The `report` command: one HTML page that needs no script, and loads nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import click
from jinja2 import Environment, PackageLoader, StrictUndefined

from agentloop.errors import ConfigurationError, StoreError
from agentloop.store import ConversationInfo
from agentloop.summary import ConversationSummary
from agentloop.transcript import Charge
from agentloop_console import figures
from agentloop_console.archive import Archive
from agentloop_console.passages import Passage, passages
from agentloop_console.terminal import note, one_line, plain
from agentloop_console.tree import Row, tree_rows

_FILTERS = (
    "cost",
    "delegated_tokens",
    "dollars",
    "duration",
    "pluralize",
    "run_cost",
    "short_id",
    "total_of",
)


class Run(NamedTuple):
    """A row of the page. A run that died, or is under way, has no summary.

    The newest run of a conversation carries what is known only of the whole: the last three fields.
    """

    conversation: ConversationInfo
    number: int
    summary: ConversationSummary | None
    charges: Sequence[Charge] = ()
    tree: Sequence[Row] = ()
    content: Sequence[Passage] = ()

    @property
    def status(self) -> str:
        """How it ended."""
        return self.summary.status if self.summary else self.conversation.status


class Bar(NamedTuple):
    """A line of a waterfall. `left` and `width` are percentages of the run's time."""

    kind: str
    label: str
    seconds: float
    left: float
    width: float


@dataclass
class ToolFigures:
    """One tool, over all runs. `slowest` is known only from runs that kept a timeline."""

    calls: int = 0
    errors: int = 0
    seconds: float = 0.0
    slowest: float | None = None


def report(
    *, ids: tuple[str, ...], output: str, limit: int, content: bool, store: str | None
) -> None:
    """Write the page."""
    if output != "-" and not output.lower().endswith((".html", ".htm")):
        raise ConfigurationError(f"The report is a web page: end its name, {output}, in .html.")
    with Archive(store) as archive:
        found = list(dict.fromkeys(map(archive.find, ids)))
        found = found or archive.store.conversations(limit=limit + 1)
        more = not ids and len(found) > limit
        found = found[:limit] if more else found
        runs = [run for each in found for run in _runs_of(archive, each, content)]
    if not runs:
        raise ConfigurationError("There is nothing to report yet: start with agentloop run.")
    page = _render(runs, conversations=len(found), more=more, content=content)
    with click.open_file(output, "wb") as file:
        file.write(page.encode())
    note(f"Wrote {figures.pluralize(len(runs), 'run')} to {'stdout' if output == '-' else output}.")


def _runs_of(archive: Archive, conversation: ConversationInfo, content: bool) -> Iterator[Run]:
    """The runs of a conversation, newest first."""
    try:
        summaries = archive.store.summaries(conversation.id)
        transcript = archive.store.load(conversation.id)
    except StoreError as error:
        note(f"Left out {one_line(conversation.id)}: {error}", fg="yellow")
        return
    unfinished = [None] if conversation.status in ("running", "interrupted") else []
    whole: dict[str, Any] = {
        "charges": transcript.charges,
        "tree": tree_rows(transcript),
        "content": list(passages(transcript)) if content else [],
    }
    for number, summary in reversed(list(enumerate([*summaries, *unfinished], 1))):
        yield Run(conversation, number, summary, **whole)
        whole = {}


def _outermost(runs: list[Run]) -> list[Run]:
    """A sub-agent that has a conversation of its own is counted once, with its parent."""
    parents = {run.conversation.id for run in runs if any(each.sub_agent for each in run.charges)}
    return [run for run in runs if run.conversation.parent_id not in parents]


def _count_model_calls(runs: list[Run]) -> int:
    """A run that died has only its charges, and a call that failed has only its run's summary."""
    summarised: Counter[str] = Counter()
    charged: Counter[str] = Counter()
    delegated = 0
    for run in runs:
        answered = [charge for charge in run.charges if charge.outcome != "failed"]
        summarised[run.conversation.id] += run.summary.iterations if run.summary else 0
        charged[run.conversation.id] += sum(not charge.sub_agent for charge in answered)
        delegated += sum(charge.sub_agent for charge in answered)
    return (summarised | charged).total() + delegated  # `|` takes the greater of each pair


def _render(runs: list[Run], **facts: Any) -> str:
    summaries, outermost = [run.summary for run in runs if run.summary], _outermost(runs)
    charges = [charge for run in outermost for charge in run.charges]
    failures: Counter[tuple[str | None, str | None]] = Counter()
    for summary in summaries:
        for failure in summary.failed_attempts:
            failures[failure.error_type, failure.phase] += failure.count
    jinja = Environment(
        loader=PackageLoader("agentloop_console", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja.filters |= {name: getattr(figures, name) for name in _FILTERS}
    jinja.filters |= {"hit_rate": hit_rate, "waterfall": waterfall}
    page = jinja.get_template("report.html").render(
        runs=runs,
        summaries=summaries,
        outcomes=Counter(run.status for run in runs).most_common(),
        charges=charges,
        model_calls=_count_model_calls(outermost),
        models=figures.by_model(charges),
        tools=_tools(summaries),
        failures=failures.most_common(),
        now=datetime.now().astimezone(),
        **facts,
    )
    return plain(page)


def hit_rate(charges: Sequence[Charge]) -> str:
    """The share of input that was read from the cache, where the provider reported on it."""
    usage = figures.total_of([c for c in charges if c.usage.cache_read_tokens is not None]).usage
    if usage.cache_read_tokens is None:
        return "-"
    return f"{usage.cache_read_tokens / max(1, usage.total_input_tokens):.0%}"


def _tools(summaries: Sequence[ConversationSummary]) -> list[tuple[str, ToolFigures]]:
    tools: defaultdict[str, ToolFigures] = defaultdict(ToolFigures)
    for summary in summaries:
        for name, calls in summary.tool_calls.items():
            tools[name].calls += calls
            tools[name].errors += summary.tool_errors.get(name, 0)
            tools[name].seconds += summary.tool_duration_seconds.get(name, 0.0)
        for span in summary.spans or ():
            if span.kind == "tool" and span.name:
                tools[span.name].slowest = max(span.seconds, tools[span.name].slowest or 0.0)
    return sorted(tools.items(), key=lambda item: -item[1].seconds)


def waterfall(summary: ConversationSummary) -> list[Bar]:
    """A bar for each attempt at a model call, each wait before a retry, and each tool call."""
    bars: list[Bar] = []
    call = attempt = 0
    whole = summary.elapsed_seconds or 1.0
    for span in sorted(summary.spans or (), key=lambda span: span.start_seconds):
        label = span.name or "wait to retry"
        if span.kind == "attempt":
            is_retry = bool(bars) and bars[-1].kind == "wait"
            call, attempt = (call, attempt + 1) if is_retry else (call + 1, 1)
            label = f"model call {call}, attempt {attempt}" if is_retry else f"model call {call}"
        if not span.ok:
            label += f": {span.name if span.kind == 'attempt' else 'failed'}"
        # A run that is stopped during a wait ends before that wait would have.
        left = min(max(100 * span.start_seconds / whole, 0), 100)
        width = min(100 * span.seconds / whole, 100 - left)
        kind = span.kind if span.ok else "failed"
        bars.append(Bar(kind, label, span.seconds, round(left, 2), round(width, 2)))
    return bars
