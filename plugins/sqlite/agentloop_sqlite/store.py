"""The store, on a path or a URL."""

import os
import re

from agentloop.errors import ConfigurationError
from agentloop.store.database import DatabaseStore
from agentloop_sqlite.backend import SQLiteBackend
from agentloop_sqlite.database import Database


class SQLiteStore(DatabaseStore):
    """Conversations in the file at `path`, which is made if need be. Use it in `with`.

    Any number of processes on one machine may share the file.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise ConfigurationError("SQLiteStore needs the path of a file, such as 'agent.db'.")
        self.path = os.path.realpath(os.path.expanduser(path))
        super().__init__(SQLiteBackend(Database(self.path)), self.path)


def from_url(location: str) -> SQLiteStore:
    """The store at a path, which may follow "sqlite:///" as it does in SQLAlchemy's URLs."""
    path = re.sub(r"^sqlite:///", "", location, flags=re.IGNORECASE)
    if path.lower().startswith("sqlite://"):
        raise ConfigurationError(
            "A SQLite URL names no host. Write sqlite:///relative.db or sqlite:////absolute.db."
        )
    return SQLiteStore(path)
