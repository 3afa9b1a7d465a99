"""The base class for clients that stand in front of others."""

import math
from collections.abc import AsyncIterator, Iterator

from agentloop.client._adapter import as_client
from agentloop.client._client import Call, Client
from agentloop.events import UsageReported
from agentloop.provider import LLMClient, ModelRequest


class Wrapper(Client):
    """A client in front of others. It goes by the first one's name, and closes them all."""

    searches_tools = True  # each client behind it deals with deferred tools in its own way

    def __init__(self, first: LLMClient, *others: LLMClient) -> None:
        self.clients = [as_client(client) for client in (first, *others)]
        self.name, self.model = self.clients[0].name, self.clients[0].model
        self.hosted_tools = frozenset.intersection(*(c.hosted_tools for c in self.clients))
        self.reports_cost = all(client.reports_cost for client in self.clients)
        deadlines = [client.default_deadline_seconds for client in self.clients]
        self.default_deadline_seconds = max(deadlines, key=lambda seconds: seconds or math.inf)

    def check(self, request: ModelRequest) -> None:
        """Refuse what any of the clients would."""
        for client in self.clients:
            client.check(request)

    def has_outstanding(self, call: Call) -> bool:
        """Whether any client has."""
        return any(client.has_outstanding(call) for client in self.clients)

    async def late_usage(self, template: ModelRequest, call: Call) -> AsyncIterator[UsageReported]:
        """That of each client."""
        for client in self.clients:
            async for used in client.late_usage(template, call):
                yield used

    def members(self) -> Iterator[Client]:
        """The clients behind this one."""
        for client in self.clients:
            yield from client.members()

    def close(self) -> None:
        """Close each client."""
        for client in self.clients:
            client.close()

    async def aclose(self) -> None:
        """Close each client, in async code."""
        for client in self.clients:
            await client.aclose()
