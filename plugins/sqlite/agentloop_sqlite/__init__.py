"""Crash-safe agentloop conversations in one SQLite file."""

from agentloop_sqlite.store import ConversationInfo, ConversationNotFound, SQLiteStore

__all__ = ["ConversationInfo", "ConversationNotFound", "SQLiteStore"]
