"""The hook `prices`: what a call cost, by your own prices or the list that genai-prices ships.

Nothing is fetched. A price that is not known is None, never zero.
"""

from collections.abc import Mapping
from typing import Annotated, NamedTuple

from pydantic import Field, ValidationError

from agentloop import hookimpl
from agentloop.errors import ConfigurationError, describe
from agentloop.provider import Usage
from agentloop.record import Record

__all__ = ["Price", "Prices"]

# Whoever runs these sets their price, whatever a vendor asks for a model of the same name.
# OpenAI's API does not serve gpt-oss, so there the base URL points to some other server.
_SELF_HOSTED = ("compatible:", "local:", "modal:", "vllm:", "openai:gpt-oss")

Dollars = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Price(Record):
    """US dollars for a million tokens. Cached tokens cost as much as input, unless priced."""

    input_mtok: Dollars
    output_mtok: Dollars
    cache_read_mtok: Dollars | None = None
    cache_write_mtok: Dollars | None = None


class _Tokens(NamedTuple):
    """Counts that do not overlap, in the order of `Price`."""

    fresh: int
    output: int
    read: int
    written: int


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
        read, written = usage.cache_read_tokens or 0, usage.cache_write_tokens or 0
        fresh = max(0, usage.total_input_tokens - read - written)
        tokens = _Tokens(fresh, usage.output_tokens, read, written)
        if price := self._own.get(_key(provider, model)) or self._own.get(_key(provider)):
            rates = (price.input_mtok if rate is None else rate for _, rate in price)
            return sum(count * rate for count, rate in zip(tokens, rates, strict=True)) / 1e6
        if _key(provider, model).startswith(_SELF_HOSTED):
            return None
        return _listed_cost(provider, model, tokens)


def _key(*names: str) -> str:
    return ":".join(name.strip().lower() for name in names)


def _listed_cost(provider: str, model: str, tokens: _Tokens) -> float | None:
    import genai_prices

    usage = genai_prices.Usage(
        input_tokens=tokens.fresh + tokens.read + tokens.written,
        output_tokens=tokens.output,
        cache_read_tokens=tokens.read,
        cache_write_tokens=tokens.written,
    )
    try:
        found = genai_prices.calc_price(usage, model, provider_id=provider)
    except LookupError:
        return None
    # The library takes "my-openai-proxy" for OpenAI, and counts a missing rate as zero.
    rates = found.model_price.input_mtok, found.model_price.output_mtok
    if found.provider.id != _key(provider) or None in rates:
        return None
    return float(found.total_price)
