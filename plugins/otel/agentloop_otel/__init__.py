"""The hook `otel`: spans and metrics in OpenTelemetry's GenAI conventions."""

from agentloop_otel.hook import OpenTelemetry

__all__ = ["OpenTelemetry"]
