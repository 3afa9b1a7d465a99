"""HTTP for the wire kit, on httpx. Start with `_session`, and then `_transport`."""

from agentloop.wire.http._transport import HttpRequest, Timeouts, Transport

__all__ = ["HttpRequest", "Timeouts", "Transport"]
