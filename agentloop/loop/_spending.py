"""Limits on tokens and dollars, shared between a run and the runs that it starts."""

from threading import Lock

from pydantic import Field

from agentloop.errors import ConfigurationError, LoopBudgetExceeded
from agentloop.provider import Usage, add_reported
from agentloop.record import Record
from agentloop.summary import ConversationStatus, Spending

NO_PRICE = (
    "A dollar limit needs the price of {}, and none is known. Prices come from the hook 'prices' "
    "of agentloop-prices, which also takes your own. Or limit tokens instead."
)


class SpendLimit(Record):
    """How much one run may spend, with its sub-agents.

    No model call starts once a limit is reached. Calls under way finish, and can pass it.
    """

    tokens: int | None = Field(default=None, ge=1)
    usd: float | None = Field(default=None, gt=0, allow_inf_nan=False)


class Ledger:
    """A run's spending. What is added here is also added to the ledgers above it."""

    def __init__(self, limit: SpendLimit | None = None, parent: "Ledger | None" = None) -> None:
        self.limit = limit
        self._above: tuple[Ledger, ...] = (parent, *parent._above) if parent else ()
        self.tokens = 0
        self.usd: float | None = None
        self.unpriced: str | None = None
        self.uncounted: str | None = None
        self._lock: Lock = parent._lock if parent else Lock()

    @property
    def needs_prices(self) -> bool:
        """Whether a dollar limit covers this run."""
        return any(ledger.limit and ledger.limit.usd for ledger in (self, *self._above))

    @property
    def spent(self) -> Spending:
        """The totals so far."""
        return Spending(tokens=self.tokens, usd=None if self.unpriced else self.usd)

    def add(self, model: str, usage: Usage, estimate: float | None) -> None:
        """Count one call, at its reported cost or else at the estimate."""
        tokens = usage.total_tokens
        cost = estimate if usage.cost_usd is None else usage.cost_usd
        with self._lock:
            for ledger in (self, *self._above):
                ledger.tokens += tokens
                ledger.usd = add_reported(ledger.usd, cost)
                if cost is None:
                    ledger.unpriced = model
                if not tokens:
                    ledger.uncounted = model

    def check(self) -> None:
        """Raise if a limit is reached, or if there is no telling whether it is."""
        for ledger in (self, *self._above):
            if (limit := ledger.limit) is None:
                continue
            if ledger.uncounted and (limit.tokens or (limit.usd and ledger.unpriced)):
                raise ConfigurationError(
                    f"{ledger.uncounted} reported no usage, so the spend limit cannot be kept."
                )
            if limit.usd and ledger.unpriced:
                raise ConfigurationError(NO_PRICE.format(ledger.unpriced))
            if limit.tokens and ledger.tokens >= limit.tokens:
                raise _reached(f"{ledger.tokens:,} tokens", f"{limit.tokens:,}")
            if limit.usd and (ledger.usd or 0) >= limit.usd:
                raise _reached(f"${ledger.usd:.4g}", f"${limit.usd:g}")


def _reached(spent: str, limit: str) -> LoopBudgetExceeded:
    message = f"The run has spent {spent}, and its limit is {limit}."
    return LoopBudgetExceeded(message, ConversationStatus.SPEND_LIMIT)
