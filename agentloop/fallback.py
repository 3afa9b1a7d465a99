"""A client that moves on to the next provider when one fails."""

from functools import partial
from itertools import pairwise

from agentloop.client import Call, Client, Steps, Wrapper
from agentloop.errors import ProviderError, logger
from agentloop.provider import ModelRequest
from agentloop.retry import Retry, attempts


class Fallback(Wrapper):
    """Tries its clients in order, each with its own retries, and keeps one attempt log.

    Every call starts again from the first client. Any `ProviderError` moves on to the next, and
    the last one's is raised. It offers the hosted tools that all the clients have.
    """

    def exchange(self, request: ModelRequest, call: Call) -> Steps:
        """Ask each client until one answers."""
        turns = pairwise(self.clients)

        def attempt(client: Client) -> Steps:
            return client.ask(request, call if client is self.clients[-1] else call.leaving_time())

        def policy(error: ProviderError) -> Retry | None:
            for failed, following in turns:
                kind = type(error).__name__
                logger.warning("%s failed with %s: trying %s.", failed.name, kind, following.name)
                return Retry(partial(attempt, following), 0.0)
            return None

        return attempts(attempt(self.clients[0]), policy, call)
