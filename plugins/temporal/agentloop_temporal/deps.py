"""A run's `deps` never enter a history. A key does, and each process finds them by it."""

from collections.abc import Callable
from inspect import isawaitable

from agentloop.errors import ConfigurationError

DepsResolver = Callable[[str], object]
"""Gives the `deps` for a key. It may be async."""


async def resolve_deps(resolver: DepsResolver | None, key: str | None) -> object:
    """The `deps` for a key, or None for a run that has no key."""
    if key is None:
        return None
    if resolver is None:
        raise ConfigurationError(
            "The run has a deps_key, and the workers cannot resolve it: pass AgentWorker(deps=...)."
        )
    deps = resolver(key)
    if isawaitable(deps):
        deps = await deps
    if deps is None:  # the agent's own deps may be another user's
        raise ConfigurationError(f"There are no deps for the key {key!r}.")
    return deps
