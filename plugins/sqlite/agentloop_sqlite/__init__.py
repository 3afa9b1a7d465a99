"""Crash-safe agentloop conversations in one SQLite file."""

from agentloop.store import ConversationInfo, ConversationNotFound
from agentloop_sqlite.store import SQLiteStore

__all__ = ["ConversationInfo", "ConversationNotFound", "SQLiteStore"]
