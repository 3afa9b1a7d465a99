"""A client that moves on to the next provider when one fails."""

from agentloop.client import Call, Steps, Wrapper
from agentloop.provider import ModelRequest
from agentloop.retry import attempts


class Fallback(Wrapper):
    """Tries its clients in order, each with its own retries, and keeps one attempt log.

    Every call starts again from the first client. Any `ProviderError` moves on to the next, and
    the last one's is raised. It offers the hosted tools that all the clients have.
    """

    def exchange(self, request: ModelRequest, call: Call) -> Steps:
        """Ask each client until one answers."""
        rest = ((client, 0.0) for client in self.clients[1:])
        return attempts(self.clients[0], request, call, lambda error: next(rest, None))
