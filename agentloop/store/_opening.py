"""Opens a store from its URL, through the entry points of the group `agentloop.stores`."""

import os
import re
from typing import TYPE_CHECKING

from agentloop import discovery

if TYPE_CHECKING:
    from agentloop.store.database import DatabaseStore

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)


def open_store(location: str | os.PathLike[str]) -> "DatabaseStore":
    """The store at a URL such as "postgresql://host/database", or in the SQLite file at a path.

    The entry point that is named after the URL's scheme is called with the whole URL.
    """
    text = os.fspath(location)
    scheme = _SCHEME.match(text)
    store: DatabaseStore = discovery.load("stores", scheme[1] if scheme else "sqlite")(text)
    return store
