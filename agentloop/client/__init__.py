"""Clients with every interface, from logic that is written once.

A `Client` implements `exchange`. `as_client` makes one of any `LLMClient`, and a `Wrapper` stands
in front of other clients, as the retry layer does.
"""

from agentloop.client._adapter import as_client
from agentloop.client._client import Call, Client, Conversation, Steps, deltas_of
from agentloop.client._wrapper import Wrapper

__all__ = ["Call", "Client", "Conversation", "Steps", "Wrapper", "as_client", "deltas_of"]
