"""Names the servers' tools, picks among them, and makes each an ordinary tool."""

import logging
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from operator import is_
from threading import Lock

from mcp import types

from agentloop import tool
from agentloop.errors import ConfigurationError
from agentloop.tools import AnyTool
from agentloop_mcp.calls import LIST_RESOURCES, READ_RESOURCE, RemoteTool
from agentloop_mcp.connection import Connection
from agentloop_mcp.schemas import repair_schema
from agentloop_mcp.session import Listing

logger = logging.getLogger("agentloop.mcp")

MAX_NAME = 64
GUARDS = ("exclude", "needs_approval")


@dataclass(frozen=True)
class _Entry:
    """A tool as its server lists it."""

    connection: Connection
    listed: types.Tool

    @property
    def plain_name(self) -> str:
        return _safe_name(f"{self.connection.name}_{self.listed.name}")

    @property
    def unique_name(self) -> str:
        """Unique, and the same in every process, so that a saved call finds its tool again."""
        checksum = zlib.crc32(ascii((self.connection.name, self.listed.name)).encode())
        return f"{self.plain_name[: MAX_NAME - 9]}_{checksum:08x}"

    @property
    def is_for_model(self) -> bool:
        """A tool may be meant for the buttons of the server's own app alone."""
        meta = self.listed.meta or {}
        ui = meta.get("ui")
        visibility = ui.get("visibility") if isinstance(ui, dict) else None
        visibility = meta.get("ui/visibility") if visibility is None else visibility
        is_hidden = isinstance(visibility, list | str) and "model" not in visibility
        return not is_hidden and meta.get("openai/visibility") != "private"

    def matches(self, name: str, pattern: str) -> bool:
        return any(fnmatchcase(each, pattern) for each in (name, self.plain_name, self.listed.name))


class ToolCatalog:
    """The tools of some connections, as those list them now.

    `patterns` holds the keywords of `MCPServers` that pick tools. They also apply to tools that
    appear later. A guard that has matched no tool yet may be for such a tool, or may be mistyped.
    So until it matches, every tool that it could have been meant for waits for approval.
    """

    def __init__(
        self,
        connections: Sequence[Connection],
        patterns: Mapping[str, list[str] | bool],
        trust_hints: bool,
        timeout_seconds: float | None,
    ) -> None:
        self._connections, self._patterns = connections, patterns
        self._trust_hints, self._timeout_seconds = trust_hints, timeout_seconds
        self.follows_changes = False
        self._lock = Lock()
        self._listings: list[Listing | None] = [None] * len(connections)
        self._fallbacks: dict[str, str] = {}  # for each guard that has matched no tool yet
        self._tools: dict[str, tuple[_Entry, AnyTool | None]] = {}

    def tools(self) -> list[AnyTool]:
        """A tool that has not changed stays the same object."""
        with self._lock:
            listings = [connection.listing for connection in self._connections]
            if not all(map(is_, listings, self._listings)):
                entries = self._entries()
                for pattern in list(self._fallbacks):
                    if _any_match(entries, pattern):
                        del self._fallbacks[pattern]
                        self._tools = {}  # those that waited under its fallback are made anew
                self._tools = {
                    name: (entry, self._tool(name, entry))
                    for name, entry in entries.items()
                    if self._is_wanted(name, entry)
                }
                self._listings = listings
            return [made for _, made in self._tools.values() if made]

    def check_patterns(self, expected: Sequence[str]) -> None:
        """Refuse a pattern that can never match, and find a fallback for a guard that yet may."""
        entries = self._entries()
        for keyword, patterns in self._patterns.items():
            for pattern in () if isinstance(patterns, bool) else patterns:
                if _any_match(entries, pattern) or any(fnmatchcase(n, pattern) for n in expected):
                    continue
                problem = f"{keyword} has {pattern!r}, which matches no tool"
                if (fallback := self.fallback_pattern(pattern)) is None:
                    names = ", ".join(entries) or "none"
                    raise ConfigurationError(f"{problem}. The tools are: {names}.")
                if keyword in GUARDS:
                    self._fallbacks[pattern] = fallback
                    logger.warning(
                        "%s yet. Until it does, %r waits for approval.", problem, fallback
                    )
                else:
                    logger.warning("%s yet.", problem)

    def fallback_pattern(self, pattern: str) -> str | None:
        """See `MCPServers.fallback_pattern`."""
        prefixes = {each: _safe_name(each.name) for each in self._connections}
        named = {
            connection: prefix
            for connection, prefix in prefixes.items()
            if pattern.startswith((f"{prefix}_", f"{prefix}*"))
        }
        listings = [connection.listing for connection in named or self._connections]
        if all(listing and not listing.may_change for listing in listings):
            return None
        return f"{min(named.values(), key=len)}_*" if named else "*"

    def _entries(self) -> dict[str, _Entry]:
        entries = [_Entry(each, listed) for each in self._connections for listed in _listed(each)]
        uses = Counter(entry.plain_name for entry in entries)
        usable = {name for name, count in uses.items() if count == 1 and len(name) <= MAX_NAME}
        return {
            entry.plain_name if entry.plain_name in usable else entry.unique_name: entry
            for entry in entries
        }

    def _selects(self, keyword: str, name: str, entry: _Entry) -> bool:
        if isinstance(patterns := self._patterns[keyword], bool):
            return patterns
        return any(entry.matches(name, pattern) for pattern in patterns)

    def _is_wanted(self, name: str, entry: _Entry) -> bool:
        return (
            entry.is_for_model
            and entry.connection.server.allows(entry.listed.name, entry.plain_name)
            and self._selects("include", name, entry)
            and not self._selects("exclude", name, entry)
        )

    def _tool(self, name: str, entry: _Entry) -> AnyTool | None:
        if name in self._tools and self._tools[name][0] == entry:
            return self._tools[name][1]
        listed, server = entry.listed, entry.connection.server
        hints = (listed.annotations if self._trust_hints else None) or types.ToolAnnotations()
        # A tool that the user singled out waits for approval, whatever it says of itself.
        waived = hints.read_only_hint and self._patterns["needs_approval"] is True
        is_held = any(entry.matches(name, pattern) for pattern in self._fallbacks.values())
        made = tool(
            RemoteTool(entry.connection, listed, lambda: self.follows_changes).call,
            name=name,
            description=listed.description or listed.title or "",
            parameters=listed.input_schema,
            timeout_seconds=self._timeout_seconds or server.tool_timeout_sec,
            needs_approval=is_held or (self._selects("needs_approval", name, entry) and not waived),
            defer=self._selects("defer", name, entry),
            idempotent=self._selects("idempotent", name, entry)
            or bool(hints.idempotent_hint or hints.read_only_hint),
        )
        return _with_valid_schema(made)


def _safe_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def _any_match(entries: Mapping[str, _Entry], pattern: str) -> bool:
    return any(entry.matches(name, pattern) for name, entry in entries.items())


def _listed(connection: Connection) -> Iterator[types.Tool]:
    if listing := connection.listing:
        yield from listing.tools
        if listing.has_resources and connection.server.resourceTools:
            own = {each.name for each in listing.tools}
            yield from (each for each in (LIST_RESOURCES, READ_RESOURCE) if each.name not in own)


def _with_valid_schema(made: AnyTool) -> AnyTool | None:
    """The tool, with its schema mended if need be. No schema may cost the other tools."""
    try:
        try:
            _ = made.schema
        except ConfigurationError as error:
            logger.info("The schema of an MCP tool is mended. %s", error)
            made = tool(made, parameters=repair_schema(made.parameters or {}))
            _ = made.schema
    except Exception as error:
        logger.warning("The MCP tool %s is left out: %.300s", made.name, error)
        return None
    return made
