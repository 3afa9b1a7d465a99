"""What a request's input costs under Anthropic's and OpenAI's documented caching rules.

A token is four characters of a block's JSON. No entry expires, and every request finds the cache
that the one before it wrote.
"""

import json
from collections.abc import Iterator
from hashlib import sha256
from typing import Any, NamedTuple

from jobs import CHARACTERS_PER_TOKEN

WRITE, READ = 1.25, 0.1
MIN_CACHED_TOKENS = 1024
MAX_BREAKPOINTS = 4
ANTHROPIC_LOOKBACK = 20

Json = dict[str, Any]


class Block(NamedTuple):
    """A piece of the prompt. A block that is `joined` shares the position of the one before it."""

    text: str
    marked: bool = False
    joined: bool = False


class Counts(NamedTuple):
    plain: int
    written: int
    read: int

    @property
    def cost(self) -> float:
        """In uncached tokens."""
        return self.plain + WRITE * self.written + READ * self.read


class Cache:
    def __init__(self, lookback: float) -> None:
        self._entries: set[bytes] = set()
        self._lookback = lookback

    def charge(self, blocks: list[Block], uncached: str = "") -> Counts:
        """Read the longest entry that a breakpoint finds, and write one at each breakpoint."""
        prefix, tokens, position, ends, read, cached = sha256(), 0, 0, [], 0, 0
        for block in blocks:
            prefix.update(block.text.encode())
            tokens += len(block.text) // CHARACTERS_PER_TOKEN
            position += not block.joined
            if (key := prefix.digest()) in self._entries:
                ends.append((position, tokens))
            if block.marked and tokens >= MIN_CACHED_TOKENS:
                found = [size for at, size in ends if position - at < self._lookback]
                read, cached = max([read, *found]), tokens
                self._entries.add(key)
        plain = tokens - cached + len(uncached) // CHARACTERS_PER_TOKEN
        return Counts(plain, cached - read, read)


def _block(value: Json, marker: str, role: str = "", joined: bool = False) -> Block:
    shown = {name: each for name, each in value.items() if name != marker}
    return Block(role + json.dumps(shown, sort_keys=True), bool(value.get(marker)), joined)


def _parts(content: str | list[Json] | None, kind: str) -> list[Json]:
    return [{"type": kind, "text": content}] if isinstance(content, str) else content or []


def references(value: Any) -> Iterator[str]:
    """The names of the deferred tools that Anthropic loads at this place."""
    if isinstance(value, dict):
        if value.get("type") == "tool_reference":
            yield value.get("tool_name") or value["name"]
        value = list(value.values())
    for member in value if isinstance(value, list) else ():
        yield from references(member)


def anthropic_blocks(body: Json) -> list[Block]:
    """Tools, system prompt, messages. A run of calls or of results is one position."""
    tools = {tool["name"]: tool for tool in body.get("tools", ())}
    shown = [tool for tool in tools.values() if not tool.get("defer_loading")]
    blocks = [_block(each, "cache_control") for each in shown + _parts(body.get("system"), "text")]
    for message in body["messages"]:
        last_type = None
        for part in _parts(message["content"], "text"):
            joined = part["type"] == last_type and last_type in ("tool_use", "tool_result")
            loaded = {"loaded": [tools[name] for name in references(part)]}
            part = part | loaded if loaded["loaded"] else part
            blocks.append(_block(part, "cache_control", message["role"], joined))
            last_type = part["type"]
    if body.get("cache_control"):
        blocks[-1] = blocks[-1]._replace(marked=True)
    if sum(block.marked for block in blocks) > MAX_BREAKPOINTS:
        raise ValueError("The request has too many cache markers.")
    return blocks


def openai_blocks(body: Json) -> list[Block]:
    """Tools, then input. `instructions` follow those, outside the cache."""
    marker = "prompt_cache_breakpoint"
    blocks = [_block(_as_shown(tool, body), marker) for tool in body.get("tools", ())]
    for item in body["input"]:
        if "content" in item and "role" in item:
            parts = _parts(item["content"], "input_text")
            blocks += [_block(part, marker, item["role"]) for part in parts]
        else:
            # The ids and status that a client may echo are not part of the prompt.
            kept = {name: each for name, each in item.items() if name not in ("id", "status")}
            blocks.append(_block(kept, marker))
    if (body.get("prompt_cache_options") or {}).get("mode") != "explicit":
        blocks[-1] = blocks[-1]._replace(marked=True)
    return [block for block in blocks if block.text != "{}"]


def _as_shown(tool: Json, body: Json) -> Json:
    """Of a deferred function or namespace, the model sees the name and the description."""
    if any(each.get("defer_loading") for each in tool.get("tools") or [tool]):
        return {"name": tool["name"], "description": tool.get("description")}
    return tool
