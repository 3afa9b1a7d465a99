"""Adds up summaries, and writes their numbers as people read them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from agentloop.provider import Usage, sum_reported
from agentloop.summary import ConversationSummary


class Totals(NamedTuple):
    """The sums over some runs. Sub-agents are left out, because their runs count for themselves.

    Attributes:
        usd: Of the runs that have a cost, reported or estimated. None if none has.
        unpriced: How many runs used tokens and have no cost.
    """

    usage: Usage
    usd: float | None
    unpriced: int
    seconds: float
    model_calls: int
    tool_calls: int
    retries: int


def cost_of(summary: ConversationSummary) -> float | None:
    """What a run's own calls cost: as reported, or else as estimated."""
    reported = summary.usage.cost_usd
    return summary.estimated_cost_usd if reported is None else reported


def total(summaries: Sequence[ConversationSummary]) -> Totals:
    """Add up runs."""
    return Totals(
        usage=sum((each.usage for each in summaries), Usage()),
        usd=sum_reported(map(cost_of, summaries)),
        unpriced=sum(cost_of(each) is None and each.usage.total_tokens > 0 for each in summaries),
        seconds=sum(each.elapsed_seconds for each in summaries),
        model_calls=sum(each.iterations for each in summaries),
        tool_calls=sum(sum(each.tool_calls.values()) for each in summaries),
        retries=sum(each.provider_retries for each in summaries),
    )


def short_id(conversation_id: str) -> str:
    """The start of a random id, which commands accept in its place. Other ids stay whole."""
    return conversation_id[:8] if re.fullmatch("[0-9a-f]{24}", conversation_id) else conversation_id


def pluralize(number: int, noun: str, plural: str | None = None) -> str:
    """Such as "1 run" or "1,200 runs"."""
    return f"{number:,} {noun if number == 1 else plural or f'{noun}s'}"


def dollars(usd: float | None) -> str:
    """A cost, with enough places to show a small one."""
    if usd is None:
        return "-"
    return "<$0.0001" if 0 < usd < 0.0001 else f"${usd:,.{4 if 0 < usd < 1 else 2}f}"


def duration(seconds: float) -> str:
    """A time, in milliseconds below one second."""
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def summary_line(summaries: Sequence[ConversationSummary]) -> str:
    """How the last of these runs ended, and what all of them took."""
    last, sums = summaries[-1], total(summaries)
    facts = [
        pluralize(sums.model_calls, "model call"),
        pluralize(sums.tool_calls, "tool call") if sums.tool_calls else "",
        pluralize(sums.retries, "retry", "retries") if sums.retries else "",
        f"{sums.usage.total_input_tokens:,} tokens in",
        f"{sums.usage.output_tokens:,} out",
        "" if sums.usd is None or sums.unpriced else dollars(sums.usd),
        duration(sums.seconds),
    ]
    return f"{last.status} on {last.provider}:{last.model}: {', '.join(filter(None, facts))}"
