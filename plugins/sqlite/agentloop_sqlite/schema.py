"""The tables, and the steps that bring a file of any earlier version up to date."""

import sqlite3
from collections.abc import Callable

from agentloop.errors import StoreError

APPLICATION_ID = int.from_bytes(b"AgLp")

# `checksum` is the CRC-32 of a conversation's entries, and NULL until it has any.
_VERSION_1 = f"""
CREATE TABLE conversations (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    correlation_id TEXT,
    parent_id TEXT,
    agent_name TEXT,
    provider TEXT NOT NULL,
    model TEXT NOT NULL,
    status TEXT NOT NULL,
    claim INTEGER,
    checksum INTEGER,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL
);
CREATE INDEX by_status ON conversations (status);
CREATE INDEX by_correlation ON conversations (correlation_id);
CREATE INDEX by_correlation_and_status ON conversations (correlation_id, status);
CREATE TABLE entries (
    position INTEGER PRIMARY KEY,
    conversation INTEGER NOT NULL REFERENCES conversations ON DELETE CASCADE,
    kind TEXT NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX entries_by_conversation ON entries (conversation);
CREATE TABLE summaries (
    position INTEGER PRIMARY KEY,
    conversation INTEGER NOT NULL REFERENCES conversations ON DELETE CASCADE,
    body TEXT NOT NULL
);
CREATE INDEX summaries_by_conversation ON summaries (conversation);
PRAGMA application_id = {APPLICATION_ID}
"""

# `length` counts a conversation's entries. It is NULL until a conversation of version 1 is first
# read, and is then given what that version did not record.
# Renaming `claim` stops a process of version 1 that already has the file open from writing to it.
_VERSION_2 = """
ALTER TABLE conversations RENAME COLUMN claim TO token;
ALTER TABLE conversations ADD COLUMN address BLOB;
ALTER TABLE conversations ADD COLUMN length INTEGER;
CREATE INDEX by_parent ON conversations (parent_id) WHERE parent_id IS NOT NULL;
CREATE TABLE letters (
    id INTEGER PRIMARY KEY,
    address BLOB NOT NULL,
    answered INTEGER NOT NULL DEFAULT 0,
    expires_at REAL NOT NULL,
    body BLOB NOT NULL
)
"""

_STEPS = _VERSION_1, _VERSION_2
SCHEMA_VERSION = len(_STEPS)


def migrate(connection: sqlite3.Connection, path: str, is_alive: Callable[[int], bool]) -> None:
    """Make or upgrade the tables, in one transaction."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        version = version_of(connection, path)
        if version == 1:
            claims = connection.execute("SELECT claim FROM conversations WHERE claim IS NOT NULL")
            if any(is_alive(claim) for (claim,) in claims.fetchall()):
                raise StoreError(
                    f"An earlier release of agentloop has a run under way in {path}, which "
                    "upgrading the file would break. Open the store when that run has ended."
                )
        for step in _STEPS[version:]:
            for statement in step.split(";"):
                connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")


def version_of(connection: sqlite3.Connection, path: str) -> int:
    """The schema's version, or 0 for a blank file. A file that is not ours to write is refused."""
    application, version, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if (application or version or tables) and application != APPLICATION_ID:
        raise StoreError(f"{path} is another program's database. Choose another path.")
    if version > SCHEMA_VERSION:
        raise StoreError(
            f"The store {path} has schema version {version}, and this agentloop-sqlite "
            f"reads up to version {SCHEMA_VERSION}. Upgrade agentloop."
        )
    return int(version)
