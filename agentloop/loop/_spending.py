"""Limits on tokens and dollars. What was spent is read from the transcript's charges."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import Field

from agentloop.errors import ConfigurationError, LoopBudgetExceeded
from agentloop.provider import sum_reported
from agentloop.record import Record
from agentloop.summary import ConversationStatus, Spending
from agentloop.transcript import Charge, Transcript

NO_PRICE = (
    "A dollar limit needs the price of {}, and none is known. Prices come from the hook 'prices' "
    "of agentloop-prices, which also takes your own. Or limit tokens instead."
)


class SpendLimit(Record):
    """How much may be spent, sub-agents included.

    No model call starts once a limit is reached. Calls under way finish, and can pass it.

    Attributes:
        per: "run" counts from the last prompt, through any approvals and crashes since.
            "conversation" counts every run.
    """

    tokens: int | None = Field(default=None, ge=1)
    usd: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    per: Literal["run", "conversation"] = "run"


class _Total(NamedTuple):
    """The charges from `start` up to `end`, with any model among them that had no price."""

    start: int = 0
    end: int = 0
    tokens: int = 0
    usd: float = 0.0
    unpriced: str | None = None

    def plus(self, charge: Charge) -> "_Total":
        tokens = charge.usage.total_tokens
        return _Total(
            self.start,
            self.end + 1,
            self.tokens + tokens,
            self.usd + (charge.usd or 0.0),
            _model_of(charge) if tokens and charge.usd is None else self.unpriced,
        )


def _model_of(charge: Charge) -> str:
    return f"{charge.provider}:{charge.model}"


class Ledger:
    """Holds a transcript's charges to a limit, and to the limits of the runs above it."""

    def __init__(
        self, transcript: Transcript, limit: SpendLimit | None, parent: "Ledger | None" = None
    ) -> None:
        self._transcript, self.limit, self._parent = transcript, limit, parent
        # Replaced whole and never changed, since sub-agents on other threads check it too.
        self._total = _Total()

    @property
    def needs_prices(self) -> bool:
        """Whether a dollar limit covers this run."""
        return bool((self.limit and self.limit.usd) or (self._parent and self._parent.needs_prices))

    def check(self) -> None:
        """Raise if a limit is reached, or if there is no telling whether it is."""
        if error := self.objection():
            raise error

    def objection(self) -> Exception | None:
        """What `check` would raise."""
        return self.own_objection() or (self._parent.objection() if self._parent else None)

    def own_objection(self) -> Exception | None:
        """The same, for this run's limit alone."""
        if (limit := self.limit) is None:
            return None
        total = self._count(0 if limit.per == "conversation" else self._transcript.budget_start)
        # Only since the last prompt: a refusal that reports nothing must not end a conversation.
        for last in self._transcript.charges[max(total.end - 1, self._transcript.budget_start) :]:
            if not last.usage.total_tokens and (limit.tokens or (limit.usd and last.usd is None)):
                message = f"{_model_of(last)} reported no usage, so the spend limit cannot be kept."
                return ConfigurationError(message)
        if limit.usd and total.unpriced:
            return ConfigurationError(NO_PRICE.format(total.unpriced))
        if limit.tokens and total.tokens >= limit.tokens:
            spent, allowed = f"{total.tokens:,} tokens", f"{limit.tokens:,}"
        elif limit.usd and total.usd >= limit.usd:
            spent, allowed = f"${total.usd:.4g}", f"${limit.usd:g}"
        else:
            return None
        message = f"The {limit.per} has spent {spent}, and its limit is {allowed}."
        return LoopBudgetExceeded(message, ConversationStatus.SPEND_LIMIT)

    def _count(self, start: int) -> _Total:
        total = self._total if self._total.start == start else _Total(start, start)
        for charge in self._transcript.charges[total.end :]:
            total = total.plus(charge)
        self._total = total
        return total


def spending_of(charges: Sequence[Charge]) -> Spending:
    """What these attempts add up to. The dollars are unknown if those of any attempt are."""
    costs = [charge.usd for charge in charges]
    return Spending(
        tokens=sum(charge.usage.total_tokens for charge in charges),
        usd=None if None in costs else sum_reported(costs),
    )
