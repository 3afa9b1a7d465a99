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
from agentloop_mcp.calls import LIST_RESOURCES, READ_RESOURCE, Caller
from agentloop_mcp.connection import Connection
from agentloop_mcp.schemas import usable
from agentloop_mcp.session import Listing

logger = logging.getLogger("agentloop.mcp")

MAX_NAME = 64
GUARDS = ("exclude", "needs_approval")


@dataclass(frozen=True)
class _Offer:
    connection: Connection
    listed: types.Tool

    @property
    def plain_name(self) -> str:
        return _legal(f"{self.connection.name}_{self.listed.name}")

    @property
    def marked_name(self) -> str:
        """Unique, and the same in every process, so that a saved call finds its tool again."""
        mark = zlib.crc32(ascii((self.connection.name, self.listed.name)).encode())
        return f"{self.plain_name[: MAX_NAME - 9]}_{mark:08x}"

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


class Offers:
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
        self._stand_ins: dict[str, str] = {}  # for each guard that has matched no tool yet
        self._made: dict[str, tuple[_Offer, AnyTool | None]] = {}

    def tools(self) -> list[AnyTool]:
        """A tool that has not changed stays the same object."""
        with self._lock:
            listings = [connection.listing for connection in self._connections]
            if not all(map(is_, listings, self._listings)):
                offers = self._offers()
                if matched := [each for each in self._stand_ins if _any_match(offers, each)]:
                    for pattern in matched:
                        del self._stand_ins[pattern]
                    self._made = {}  # these were made to wait
                self._made = {
                    name: (offer, self._tool(name, offer))
                    for name, offer in offers.items()
                    if self._is_wanted(name, offer)
                }
                self._listings = listings
            return [made for _, made in self._made.values() if made]

    def check_patterns(self, expected: Sequence[str]) -> None:
        """Refuse a pattern that can never match, and find a stand-in for a guard that yet may."""
        offers = self._offers()
        for keyword, patterns in self._patterns.items():
            for pattern in () if isinstance(patterns, bool) else patterns:
                if _any_match(offers, pattern) or any(fnmatchcase(n, pattern) for n in expected):
                    continue
                problem = f"{keyword} has {pattern!r}, which matches no tool"
                if (stand_in := self.stand_in(pattern)) is None:
                    names = ", ".join(offers) or "none"
                    raise ConfigurationError(f"{problem}. The tools are: {names}.")
                if keyword in GUARDS:
                    self._stand_ins[pattern] = stand_in
                    logger.warning(
                        "%s yet. Until it does, %r waits for approval.", problem, stand_in
                    )
                else:
                    logger.warning("%s yet.", problem)

    def stand_in(self, pattern: str) -> str | None:
        """See `MCPServers.stand_in`."""
        named = [
            connection
            for connection in self._connections
            if pattern.startswith((_legal(connection.name) + "_", _legal(connection.name) + "*"))
        ]
        listings = [connection.listing for connection in named or self._connections]
        if all(listing and not listing.may_change for listing in listings):
            return None
        return min((f"{_legal(connection.name)}_*" for connection in named), key=len, default="*")

    def _offers(self) -> dict[str, _Offer]:
        offers = [_Offer(each, listed) for each in self._connections for listed in _listed(each)]
        uses = Counter(offer.plain_name for offer in offers)
        fit = {name for name, count in uses.items() if count == 1 and len(name) <= MAX_NAME}
        return {(o.plain_name if o.plain_name in fit else o.marked_name): o for o in offers}

    def _picks(self, keyword: str, name: str, offer: _Offer) -> bool:
        if isinstance(patterns := self._patterns[keyword], bool):
            return patterns
        return any(offer.matches(name, pattern) for pattern in patterns)

    def _is_wanted(self, name: str, offer: _Offer) -> bool:
        return (
            offer.is_for_model
            and offer.connection.server.offers(offer.listed.name, offer.plain_name)
            and self._picks("include", name, offer)
            and not self._picks("exclude", name, offer)
        )

    def _tool(self, name: str, offer: _Offer) -> AnyTool | None:
        if name in self._made and self._made[name][0] == offer:
            return self._made[name][1]
        listed, server = offer.listed, offer.connection.server
        hints = (listed.annotations if self._trust_hints else None) or types.ToolAnnotations()
        # A tool that the user singled out waits for approval, whatever it says of itself.
        waived = hints.read_only_hint and self._patterns["needs_approval"] is True
        is_held = any(offer.matches(name, pattern) for pattern in self._stand_ins.values())
        made = tool(
            Caller(offer.connection, listed, lambda: self.follows_changes).call,
            name=name,
            description=listed.description or listed.title or "",
            parameters=listed.input_schema,
            timeout_seconds=self._timeout_seconds or server.tool_timeout_sec,
            needs_approval=is_held or (self._picks("needs_approval", name, offer) and not waived),
            defer=self._picks("defer", name, offer),
            idempotent=self._picks("idempotent", name, offer)
            or bool(hints.idempotent_hint or hints.read_only_hint),
        )
        return _checked(made)


def _legal(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def _any_match(offers: Mapping[str, _Offer], pattern: str) -> bool:
    return any(offer.matches(name, pattern) for name, offer in offers.items())


def _listed(connection: Connection) -> Iterator[types.Tool]:
    if listing := connection.listing:
        yield from listing.tools
        if listing.has_resources and connection.server.resourceTools:
            own = {each.name for each in listing.tools}
            yield from (each for each in (LIST_RESOURCES, READ_RESOURCE) if each.name not in own)


def _checked(made: AnyTool) -> AnyTool | None:
    """The tool, with its schema mended if need be. No schema may cost the other tools."""
    try:
        try:
            _ = made.schema
        except ConfigurationError as error:
            logger.info("The schema of an MCP tool is mended. %s", error)
            made = tool(made, parameters=usable(made.parameters or {}))
            _ = made.schema
    except Exception as error:
        logger.warning("The MCP tool %s is left out: %.300s", made.name, error)
        return None
    return made
