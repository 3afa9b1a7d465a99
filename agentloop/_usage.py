"""Tokens and money. Transcripts hold them, so they stand below the provider's types."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Annotated, TypeVar

from pydantic import Field

from agentloop.record import Record

Number = TypeVar("Number", int, float)
Detail = TypeVar("Detail")
# Most replies report few of these, so they are written out only when they are set.
_IfReported = Annotated[Detail | None, Field(exclude_if=lambda value: value is None)]


def sum_reported(values: Iterable[Number | None]) -> Number | None:
    """The sum of those values that were reported, or None if none was."""
    reported = [value for value in values if value is not None]
    return sum(reported) if reported else None


class Usage(Record):
    """Tokens and money, as the provider reported them. None means unreported, never zero.

    Attributes:
        reasoning_tokens: The part of `output_tokens` that was spent on reasoning.
        input_includes_cached: Whether `input_tokens` counts the cache reads and writes.
        cache_write_1h_tokens: The part of `cache_write_tokens` that is kept for an hour.
        input_audio_tokens: The part of the fresh input that was audio.
        output_audio_tokens: The part of `output_tokens` that was audio.
        output_image_tokens: The part of `output_tokens` that was generated images.
        web_searches: Those that the provider ran and bills. So are `file_searches`, and
            `code_executions`, which counts the sandbox sessions or calls that are billed.
        service_tier: In the provider's words, such as "priority", "flex" or "batch".
        speed: Such as "fast", where the provider sells that apart from the tier.
        region: Where the model was made to run, such as "us", if the reply says.
        host: The server that answered, if it is not the provider's own. Its prices may differ.
            This and the three before it describe one call, so a sum has none of them.
    """

    input_tokens: int = Field(default=0, ge=0)
    output_tokens: int = Field(default=0, ge=0)
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost_usd: float | None = None
    input_includes_cached: bool = False
    cache_write_1h_tokens: _IfReported[int] = None
    input_audio_tokens: _IfReported[int] = None
    output_audio_tokens: _IfReported[int] = None
    output_image_tokens: _IfReported[int] = None
    web_searches: _IfReported[int] = None
    file_searches: _IfReported[int] = None
    code_executions: _IfReported[int] = None
    service_tier: _IfReported[str] = None
    speed: _IfReported[str] = None
    region: _IfReported[str] = None
    host: _IfReported[str] = None

    @property
    def total_input_tokens(self) -> int:
        """All input, fresh and cached, whichever way it was reported."""
        if self.input_includes_cached:
            return self.input_tokens
        return self.input_tokens + (self.cache_read_tokens or 0) + (self.cache_write_tokens or 0)

    @property
    def total_tokens(self) -> int:
        """All input and output."""
        return self.total_input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        """The sum, whose `input_tokens` always includes cached tokens."""
        return Usage.total([self, other])

    @classmethod
    def total(cls, usages: Sequence["Usage"]) -> "Usage":
        """The sum of any number of them."""
        return Usage(
            input_tokens=sum(usage.total_input_tokens for usage in usages),
            output_tokens=sum(usage.output_tokens for usage in usages),
            input_includes_cached=True,
            **{name: sum_reported(map(attrgetter(name), usages)) for name in _AMOUNTS},
        )


_AMOUNTS = (
    "cache_read_tokens",
    "cache_write_tokens",
    "cache_write_1h_tokens",
    "reasoning_tokens",
    "input_audio_tokens",
    "output_audio_tokens",
    "output_image_tokens",
    "web_searches",
    "file_searches",
    "code_executions",
    "cost_usd",
)
