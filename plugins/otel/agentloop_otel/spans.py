"""What is kept of a run while its spans are open."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import RLock

from opentelemetry import trace

from agentloop.provider import Usage
from agentloop.summary import ConversationContext, ConversationSummary
from agentloop_otel.attributes import Attributes, known


@dataclass
class OpenSpan:
    """A span, with the labels under which its duration is counted.

    Attributes:
        usage: For a model call, what its attempts have used so far.
        estimate_usd: The estimated cost of that.
        progress_reports: For a tool call, how many it has made.
        returned: For a tool call, the monotonic time at which its function returned or raised.
    """

    span: trace.Span
    labels: Attributes
    began: float = field(default_factory=time.monotonic)
    usage: Usage = field(default_factory=Usage)
    estimate_usd: float | None = None
    progress_reports: int = 0
    returned: float | None = None

    def set(self, attributes: Attributes) -> None:
        """Set those attributes that have a value."""
        self.span.set_attributes(known(attributes))

    def add_event(self, name: str, attributes: Attributes) -> None:
        """Add an event, with those attributes that have a value."""
        self.span.add_event(name, known(attributes))

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Be the parent of the spans that a tool makes."""
        with trace.use_span(self.span):
            yield
        self.returned = time.monotonic()


@dataclass
class RunSpans:
    """The open spans of one run.

    Attributes:
        context: It is held so that no other object gets its id.
        labels: What the spans of its model calls and tool calls carry. A handoff changes them.
        saw_start: Whether the hook has heard all of the run, which can move between workers.
        counted: The usage that has gone into the metrics.
        counted_estimate_usd: The estimates of the attempts that have.
        lock: For `tools`, since a call that starts early opens its span on its own thread.
    """

    context: ConversationContext
    root: OpenSpan
    labels: Attributes
    chat: OpenSpan | None = None
    tools: dict[str, OpenSpan] = field(default_factory=dict)
    saw_start: bool = False
    counted: Usage = field(default_factory=Usage)
    counted_estimate_usd: float = 0.0
    lock: RLock = field(default_factory=RLock)

    def uncounted(self, summary: ConversationSummary) -> tuple[Usage, float | None]:
        """The usage and the estimate that only the summary has, such as a blocked reply's."""
        total, counted = summary.usage, self.counted
        usage = Usage(
            input_tokens=max(total.total_input_tokens - counted.total_input_tokens, 0),
            output_tokens=max(total.output_tokens - counted.output_tokens, 0),
            cost_usd=_excess(total.cost_usd, counted.cost_usd),
        )
        return usage, _excess(summary.estimated_cost_usd, self.counted_estimate_usd)


def _excess(total_usd: float | None, counted_usd: float | None) -> float | None:
    """Sums in another order differ in their last digits, which is no cost."""
    return max(round((total_usd or 0.0) - (counted_usd or 0.0), 12), 0.0) or None
