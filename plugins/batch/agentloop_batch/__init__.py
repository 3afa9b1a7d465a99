"""`Batched(client)` sends the model calls of many runs through a provider's batch API."""

from agentloop_batch.api import BatchStatus
from agentloop_batch.client import Batched

__all__ = ["BatchStatus", "Batched"]
