"""Finds the stored conversations that an agent was in the middle of when its process stopped."""

from collections.abc import Iterator

from agentloop.errors import ConfigurationError, RunCancelled
from agentloop.store import ConversationInfo, ListingStore, Store

PAGE = 500


def unfinished(store: Store | None, agent_name: str | None) -> list[ConversationInfo]:
    """Oldest first. A sub-agent's is left to its parent, and a cancel that was asked for stands."""
    if not isinstance(store, ListingStore):
        raise ConfigurationError("To recover, an agent needs a store that can list conversations.")
    found = []
    for info in (*_with_status(store, "interrupted"), *_with_status(store, "cancelled")):
        if info.agent_name != agent_name or (info.parent_id and info.parent_id in store):
            continue
        summaries = store.summaries(info.id) if info.status == "cancelled" else []
        # A resume that was refused has left a later summary, and the status as it was.
        causes = [summary.error_type for summary in summaries if summary.status == "cancelled"]
        if causes[-1:] != [RunCancelled.__name__]:
            found.append(info)
    return sorted(found, key=lambda info: info.number)


def _with_status(store: ListingStore, status: str) -> Iterator[ConversationInfo]:
    page = store.conversations(status=status, limit=PAGE)
    while page:
        yield from page
        page = store.conversations(status=status, limit=PAGE, before=page[-1])
