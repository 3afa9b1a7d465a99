"""All of a database store that does not depend on the database.

`DatabaseStore` has the methods that users call, on top of a `Backend` that holds the SQL. A package
that builds on this must depend on PyNaCl, which the core does not install.
"""

from agentloop.store.database._backend import (
    Backend,
    BackendClaim,
    Holder,
    Mailbox,
    Query,
    claim_lost,
    conversation_busy,
)
from agentloop.store.database._store import DatabaseStore

__all__ = [
    "Backend",
    "BackendClaim",
    "DatabaseStore",
    "Holder",
    "Mailbox",
    "Query",
    "claim_lost",
    "conversation_busy",
]
