"""Durable storage: what a store must do, and how a run writes to one."""

from agentloop.store._opening import open_store
from agentloop.store._protocols import (
    Claim,
    ConversationInfo,
    ConversationNotFound,
    ListingStore,
    LiveRun,
    SteerableClaim,
    Store,
    was_stopped,
)

__all__ = [
    "Claim",
    "ConversationInfo",
    "ConversationNotFound",
    "ListingStore",
    "LiveRun",
    "SteerableClaim",
    "Store",
    "open_store",
    "was_stopped",
]
