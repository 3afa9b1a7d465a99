"""The hook `prices`: what a call cost, by your own prices or the list that genai-prices ships.

Nothing is fetched. A price that is not known is None, never zero.
"""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field, ValidationError

from agentloop import hookimpl
from agentloop.errors import ConfigurationError, describe
from agentloop.provider import Usage
from agentloop.record import Record
from agentloop_prices._tokens import Tokens

__all__ = ["Price", "Prices"]

Dollars = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Price(Record):
    """US dollars for a million tokens, or for a thousand searches.

    Cached tokens cost as much as input, and one-hour cache writes as much as others, unless priced.
    Tokens in a batch cost half.
    """

    input_mtok: Dollars
    output_mtok: Dollars
    cache_read_mtok: Dollars | None = None
    cache_write_mtok: Dollars | None = None
    cache_write_1h_mtok: Dollars | None = None
    web_searches_kcount: Dollars = 0


class Prices:
    """Estimates the cost of each call.

    Args:
        own: Prices that come before the list's, under "provider:model", or under "provider" for
            all of its models. Each is a `Price`, or a mapping of its fields.
    """

    def __init__(self, own: Mapping[str, Price | Mapping[str, float]] | None = None) -> None:
        self._own: dict[str, Price] = {}
        for name, price in (own or {}).items():
            try:
                self._own[_key(*name.split(":", 1))] = Price.model_validate(price)
            except ValidationError as error:
                raise ConfigurationError(f"The price of {name!r}: {describe(error)}.") from None

    @hookimpl
    def estimate_cost(self, provider: str, model: str, usage: Usage) -> float | None:
        """The cost of `usage` in US dollars, or None if the model's price is not known."""
        if price := self._own.get(_key(provider, model)) or self._own.get(_key(provider)):
            return _own_cost(price, usage)
        from agentloop_prices._listed import listed_cost  # the list is slow to load

        return listed_cost(_key(provider), _key(model), usage)


def _own_cost(price: Price, usage: Usage) -> float:
    tokens = Tokens.of(usage)
    read = price.input_mtok if price.cache_read_mtok is None else price.cache_read_mtok
    write = price.input_mtok if price.cache_write_mtok is None else price.cache_write_mtok
    hour = write if price.cache_write_1h_mtok is None else price.cache_write_1h_mtok
    millionths = (
        tokens.fresh * price.input_mtok
        + tokens.output * price.output_mtok
        + tokens.read * read
        + tokens.written * write
        + tokens.written_for_an_hour * hour
    )
    if usage.service_tier == "batch":
        millionths /= 2
    return millionths / 1e6 + max(usage.web_searches or 0, 0) * price.web_searches_kcount / 1e3


def _key(*names: str) -> str:
    return ":".join(name.strip().lower() for name in names)
