"""Crash-safe agentloop conversations in PostgreSQL, shared by many servers."""

from agentloop_postgres.store import PostgresStore

__all__ = ["PostgresStore"]
