"""Adds up what conversations used, and writes numbers as people read them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from agentloop import discovery
from agentloop.provider import Usage, sum_reported
from agentloop.summary import ConversationSummary
from agentloop.transcript import Charge


class Totals(NamedTuple):
    """The sum of some charges.

    Attributes:
        usd: Of those that have a cost, reported or estimated. None if none has.
        unpriced: How many models used tokens that have no cost.
    """

    usage: Usage
    usd: float | None
    unpriced: int


def charge_of(summary: ConversationSummary) -> Charge:
    """What a run's own model calls used, as one charge."""
    fields = {"provider", "model", "usage", "estimated_cost_usd"}
    return Charge(**{name: getattr(summary, name) for name in fields})


def total_of(charges: Sequence[Charge]) -> Totals:
    """Add up charges."""
    unpriced = [each for each in charges if each.usd is None and each.usage.total_tokens]
    return Totals(
        usage=Usage.total([each.usage for each in charges]),
        usd=sum_reported(each.usd for each in charges),
        unpriced=len(set(map(model_of, unpriced))),
    )


def model_of(charge: Charge) -> str:
    """Such as "openai:gpt-4o"."""
    return f"{charge.provider}:{charge.model}"


def by_model(charges: Iterable[Charge]) -> list[tuple[str, list[Charge]]]:
    """The charges of each model, with the one that used the most tokens first."""
    groups = defaultdict(list)
    for charge in charges:
        groups[model_of(charge)].append(charge)
    return sorted(groups.items(), key=lambda group: -total_of(group[1]).usage.total_tokens)


def estimated(charge: Charge) -> Charge:
    """The charge with a cost from the hook `prices`, if it has none and that is installed."""
    if charge.usd is not None or not has_prices():
        return charge
    cost = _prices().estimate_cost(charge.provider, charge.model, charge.usage)
    return charge.model_copy(update={"estimated_cost_usd": cost})


@cache
def has_prices() -> bool:
    """Whether the hook `prices` is installed."""
    return any(entry.name == "prices" for entry in discovery.installed("hooks"))


@cache
def _prices() -> Any:
    return discovery.load("hooks", "prices")()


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


def cost(totals: Totals) -> str:
    """A cost, with a + if it leaves out tokens that have no price."""
    return dollars(totals.usd) + ("+" if totals.unpriced and totals.usd is not None else "")


def duration(seconds: float) -> str:
    """A time, in milliseconds below one second."""
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def spent_line(totals: Totals) -> str:
    """Such as "1,200 tokens, $0.0040"."""
    tokens = pluralize(totals.usage.total_tokens, "token")
    return tokens if totals.usd is None else f"{tokens}, {cost(totals)}"


def delegated_tokens(summary: ConversationSummary) -> int:
    """What a run's sub-agents used."""
    return max(summary.spent.tokens - summary.usage.total_tokens, 0)


def run_cost(summary: ConversationSummary) -> float | None:
    """What a run cost with its sub-agents, if all of that is known."""
    return summary.spent.usd if summary.spent.tokens else charge_of(summary).usd


def summary_line(summaries: Sequence[ConversationSummary], model: str | None = None) -> str:
    """How the last of these runs ended, and what all of them took."""
    last, usage = summaries[-1], Usage.total([each.usage for each in summaries])
    tool_calls = sum(sum(each.tool_calls.values()) for each in summaries)
    retries = sum(each.provider_retries for each in summaries)
    delegated = sum(map(delegated_tokens, summaries))
    costs = [run_cost(each) for each in summaries if each.spent.tokens or each.usage.total_tokens]
    facts = [
        pluralize(sum(each.iterations for each in summaries), "model call"),
        pluralize(tool_calls, "tool call") if tool_calls else "",
        pluralize(retries, "retry", "retries") if retries else "",
        f"{usage.total_input_tokens:,} tokens in",
        f"{usage.output_tokens:,} out",
        f"{delegated:,} by sub-agents" if delegated else "",
        dollars(sum_reported(costs)) if costs and None not in costs else "",
        duration(sum(each.elapsed_seconds for each in summaries)),
    ]
    model = model or f"{last.provider}:{last.model}"
    return f"{last.status} on {model}: {', '.join(filter(None, facts))}"
