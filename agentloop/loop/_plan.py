"""What an agent brings to one turn. It serves both the request and the calls of the reply."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from pydantic import Field

from agentloop.provider import ModelRequest
from agentloop.record import Record


class LoopOptions(Record):
    """The loop's finer settings.

    Attributes:
        output_corrections: How often in a run a typed answer that does not fit is sent back.
        parallel_tools: The most calls of one reply that run at once.
        max_result_characters: A longer result is sent as its head and its tail.
    """

    output_corrections: int = Field(default=2, ge=0)
    parallel_tools: int = Field(default=8, ge=1)
    max_result_characters: int = Field(default=200_000, ge=100)


class ToolTraits(Protocol):
    """All that the loop knows of a tool. `Tool` says what each means."""

    timeout_seconds: float | None
    parallel_safe: bool
    needs_approval: bool
    external: bool
    ends_run: bool
    read_only: bool
    delegates: bool

    @property
    def resumable(self) -> bool:
        """Whether a call that was interrupted may be started again."""

    @property
    def handoff(self) -> str | None:
        """The name of the agent that a call gives the conversation to."""


class Plan(NamedTuple):
    """The tools that are on, by name; the request without its messages; and the settings.

    `switched_off` names the tools that `enabled` has left out. It is None if that is not known.
    """

    tools: Mapping[str, ToolTraits]
    template: ModelRequest
    options: LoopOptions
    switched_off: frozenset[str] | None = None

    @property
    def starts_early(self) -> bool:
        """Whether some call could start while its reply is still arriving."""
        return any(tool.read_only for tool in self.tools.values())
