"""Names the servers' tools, picks among them, and makes each an ordinary tool."""

import logging
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from mcp import types

from agentloop import tool
from agentloop.errors import ConfigurationError, ToolError
from agentloop.tools import AnyTool
from agentloop_mcp.connection import Connection
from agentloop_mcp.results import read_result

logger = logging.getLogger("agentloop.mcp")

MAX_NAME = 64


@dataclass(frozen=True)
class _Offer:
    connection: Connection
    listed: types.Tool

    @property
    def plain_name(self) -> str:
        return re.sub(r"[^A-Za-z0-9_-]", "_", f"{self.connection.name}_{self.listed.name}")

    @property
    def marked_name(self) -> str:
        """Unique, and the same in every process, so that a saved call finds its tool again."""
        mark = zlib.crc32(ascii((self.connection.name, self.listed.name)).encode())
        return f"{self.plain_name[: MAX_NAME - 9]}_{mark:08x}"

    async def call(self, /, **arguments: object) -> object:
        result = await self.connection.call(self.listed.name, arguments)
        text, media = read_result(result)
        if result.is_error:
            raise ToolError(self.connection.server.scrub(text) or "The tool failed.")
        return [text, *media] if media else text


def make_tools(
    listings: Mapping[Connection, list[types.Tool]],
    patterns: Mapping[str, list[str] | bool],
    trust_hints: bool,
    timeout_seconds: float | None,
) -> list[AnyTool]:
    """`patterns` holds the keywords include, exclude, needs_approval and idempotent."""
    offers = _named(_Offer(owner, each) for owner, listed in listings.items() for each in listed)
    picked = {keyword: _pick(offers, keyword, given) for keyword, given in patterns.items()}
    wanted, tools = picked["include"] - picked["exclude"], []
    for name, offer in offers.items():
        if name not in wanted or not offer.connection.server.offers(offer.listed.name):
            continue
        hints = (offer.listed.annotations if trust_hints else None) or types.ToolAnnotations()
        # A tool that the user singled out waits for approval, whatever it says of itself.
        waived = hints.read_only_hint and patterns["needs_approval"] is True
        repeatable = bool(hints.read_only_hint or hints.idempotent_hint)
        made = tool(
            offer.call,
            name=name,
            description=offer.listed.description or offer.listed.title or "",
            parameters={"type": "object", "properties": {}, **offer.listed.input_schema},
            timeout_seconds=timeout_seconds,
            needs_approval=name in picked["needs_approval"] and not waived,
            idempotent=name in picked["idempotent"] or repeatable,
        )
        try:
            _ = made.schema
        except ConfigurationError as error:
            logger.warning("An MCP tool is left out. %s", error)
        else:
            tools.append(made)
    return tools


def _named(offers: Iterable[_Offer]) -> dict[str, _Offer]:
    offers = list(offers)
    uses = Counter(offer.plain_name for offer in offers)
    fit = {name for name, count in uses.items() if count == 1 and len(name) <= MAX_NAME}
    return {(o.plain_name if o.plain_name in fit else o.marked_name): o for o in offers}


def _pick(offers: Mapping[str, _Offer], keyword: str, patterns: list[str] | bool) -> set[str]:
    if isinstance(patterns, bool):
        return set(offers) if patterns else set()
    picked = set()
    for pattern in patterns:
        matches = {
            name
            for name, offer in offers.items()
            if any(fnmatchcase(n, pattern) for n in (name, offer.plain_name, offer.listed.name))
        }
        if not matches:  # a slip here would leave a dangerous tool unguarded
            raise ConfigurationError(
                f"{keyword} has {pattern!r}, which matches no tool. "
                f"The tools are: {', '.join(offers) or 'none'}."
            )
        picked |= matches
    return picked
