"""A call's tokens, by the rate that they are billed at."""

from typing import NamedTuple, Self

from agentloop.provider import Usage


class Tokens(NamedTuple):
    """Counts that do not overlap, whichever way the provider reported them."""

    fresh: int
    output: int
    read: int
    written: int
    written_for_an_hour: int

    @classmethod
    def of(cls, usage: Usage) -> Self:
        """Split `usage`. A count that contradicts the others is never taken below zero."""
        read, written, hour = (
            max(count or 0, 0)
            for count in (
                usage.cache_read_tokens,
                usage.cache_write_tokens,
                usage.cache_write_1h_tokens,
            )
        )
        fresh = max(usage.total_input_tokens - read - written, 0)
        return cls(fresh, usage.output_tokens, read, max(written - hour, 0), hour)
