"""The metrics, and what is counted in each."""

from opentelemetry.metrics import Meter

from agentloop.provider import Usage
from agentloop.summary import ConversationSummary
from agentloop_otel import attributes
from agentloop_otel.attributes import Attributes, known, of_failure

_DURATIONS = {
    "chat": ("gen_ai.client.operation.duration", "The duration of model calls."),
    "invoke_agent": ("gen_ai.invoke_agent.duration", "The duration of runs."),
    "execute_tool": ("gen_ai.execute_tool.duration", "The duration of tool calls."),
}


class Instruments:
    """The histograms have the buckets that the conventions advise."""

    def __init__(self, meter: Meter) -> None:
        seconds = [0.01 * 2**power for power in range(14)]
        self._durations = {
            operation: meter.create_histogram(
                name, "s", description, explicit_bucket_boundaries_advisory=seconds
            )
            for operation, (name, description) in _DURATIONS.items()
        }
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            "{token}",
            "The input and output tokens of model calls.",
            explicit_bucket_boundaries_advisory=[4**power for power in range(14)],
        )
        counter = meter.create_counter
        self.stalls = counter("agentloop.stalls", "{stall}", "Calls that a model kept repeating.")
        self._cost = counter("agentloop.cost", "{USD}", "The reported or else estimated cost.")
        self._runs = counter("agentloop.runs", "{run}", "Runs, by how they ended.")
        self._retries = counter("agentloop.retries", "{attempt}", "Attempts after a call's first.")
        self._failures = counter("agentloop.failed_attempts", "{attempt}", "Retried or not.")

    def count_duration(self, seconds: float, labels: Attributes) -> None:
        """Count a run, model call or tool call, in the histogram of its kind."""
        self._durations[labels["gen_ai.operation.name"]].record(seconds, labels)

    def count_usage(self, usage: Usage, estimate: float | None, labels: Attributes) -> None:
        """Count what an attempt used."""
        if usage.total_tokens:  # none at all means unreported
            self._tokens.record(usage.total_input_tokens, labels | {"gen_ai.token.type": "input"})
            self._tokens.record(usage.output_tokens, labels | {"gen_ai.token.type": "output"})
        if usage.cost_usd is not None:
            self._cost.add(usage.cost_usd, labels | {"agentloop.cost.source": "reported"})
        elif estimate is not None:
            self._cost.add(estimate, labels | {"agentloop.cost.source": "estimated"})

    def count_run(self, summary: ConversationSummary) -> None:
        """Count a run's outcome and its attempts."""
        labels = known(attributes.labels(summary))
        self._runs.add(1, labels | {"agentloop.status": summary.status.value})
        self._retries.add(summary.provider_retries, labels)
        for failure in summary.failed_attempts:
            self._failures.add(failure.count, labels | known(of_failure(failure)))
