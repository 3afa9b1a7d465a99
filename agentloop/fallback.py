"""A client that moves on to the next provider when one fails."""

from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from operator import is_

from agentloop.client import Call, Client, Steps, Wrapper
from agentloop.errors import ConfigurationError, ProviderError, logger
from agentloop.provider import ModelRequest
from agentloop.retry import Retry, attempts
from agentloop.transcript import MediaPart


@dataclass
class _AbleClients:
    """The clients that take these files. A run asks again only when its files change."""

    files: list[MediaPart] = field(default_factory=list)
    clients: list[Client] = field(default_factory=list)


class Fallback(Wrapper):
    """Tries its clients in order, each with its own retries, and keeps one attempt log.

    Every call starts again from the first client, unless another has a reply that an earlier run
    has paid for. Any `ProviderError` moves on to the next, unless it is `outstanding`, and the last
    one's is raised. A client that cannot take a file in the user's messages is passed over. It
    offers the hosted tools that all the clients have.
    """

    def exchange(self, request: ModelRequest, call: Call) -> Steps:
        """Ask each client until one answers."""
        able = self._able_clients(request, call)
        clients = sorted(able, key=lambda client: not client.has_outstanding(call))
        pairs = pairwise(clients)

        def attempt(client: Client) -> Steps:
            return client.ask(request, call if client is clients[-1] else call.leaving_time())

        def policy(error: ProviderError) -> Retry | None:
            if (pair := next(pairs, None)) is None:
                return None
            failed, following = pair
            kind = type(error).__name__
            logger.warning("%s failed with %s: trying %s.", failed.name, kind, following.name)
            return Retry(partial(attempt, following), 0.0)

        return attempts(attempt(clients[0]), policy, call)

    def _able_clients(self, request: ModelRequest, call: Call) -> list[Client]:
        """If none takes the files, the first is asked all the same, and says why it cannot."""
        files = [
            part
            for message in request.messages
            if message.role == "user"
            for part in message.content
            if isinstance(part, MediaPart)
        ]
        known = call.state(self, _AbleClients)
        if len(files) != len(known.files) or not all(map(is_, files, known.files)):
            known.files, known.clients = files, [c for c in self.clients if _can_encode(c, request)]
        return known.clients or self.clients


def _can_encode(client: Client, request: ModelRequest) -> bool:
    """Only a client that can `encode` a request without sending it can tell beforehand."""
    for member in client.members():
        try:
            if encode := getattr(member, "encode", None):
                encode(member.narrow(request))
        except ConfigurationError:
            continue
        return True
    logger.warning("%s cannot take a file in this conversation, and is passed over.", client.name)
    return False
