"""Turns a Responses reply's output into the input items that the server takes back.

Some items refer to what the server holds or can decrypt, and that does not last: a container
expires after twenty idle minutes, and encrypted reasoning is tied to one account. A turn that is
refused for such a reason is rebuilt from its parts from then on.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from pydantic_core import to_json

from agentloop.transcript import Message, Origin
from agentloop.wire import Json
from agentloop_openai.codec import without

MAX_STALE_TURNS = 100_000

_LOST_CONTAINER = r"container.{0,100}(expired|not found|not running)|expired container"
_LOST_REASONING = (
    r"encrypted.content.{0,200}(could not be|invalid)|(decrypt|invalid).{0,40}encrypted.content"
    r"|item with id.{0,120}not found|without its required|different azure openai resource"
)
_TIED_TO_REASONING = ("message", "function_call")


class StaleTurns:
    """Remembers, for one client, the turns whose references have gone stale."""

    def __init__(self) -> None:
        self._keys: set[int] = set()

    def __contains__(self, origin: Origin) -> bool:
        return bool(self._keys) and _key(origin) in self._keys

    def learn(self, refusal: str, messages: Sequence[Message]) -> bool:
        """Mark the turns that a refusal blames, and say whether there are any new ones."""
        origins = [m.origin for m in messages if m.origin and m.origin.api == "responses"]
        fresh = [origin for origin in origins if origin not in self]
        if re.search(_LOST_CONTAINER, refusal, re.IGNORECASE):
            blamed = _with_lost_container(refusal, fresh)
        elif re.search(_LOST_REASONING, refusal, re.IGNORECASE):
            blamed = fresh
        else:
            return False
        if len(self._keys) > MAX_STALE_TURNS:
            self._keys = set()  # each costs its conversation one refusal to learn again
        self._keys.update(map(_key, blamed))
        return bool(blamed)


def _key(origin: Origin) -> int:
    return hash(to_json(origin.raw))


def _with_lost_container(refusal: str, origins: list[Origin]) -> list[Origin]:
    """The turns of all containers but the newest, which may live on, or else those of that one."""
    users = [origin for origin in origins if containers(origin.raw)]
    newest = containers(users[-1].raw) if users else set()
    if newest & set(re.findall(r"[\w-]+", refusal)):
        return users
    return [origin for origin in users if containers(origin.raw) != newest] or users


def containers(items: Iterable[Any]) -> set[str]:
    """The ids of the containers that ran code in these items."""
    return {i["container_id"] for i in items if isinstance(i, dict) and i.get("container_id")}


def as_input(item: Json, refused: Collection[str]) -> Json:
    """An item without the `refused` fields, the nulls that gateways add, or what is output only."""
    if item["type"] in ("reasoning", *_TIED_TO_REASONING):
        item = {name: value for name, value in item.items() if value is not None}
    item = without(item, ("created_by", *refused))
    if refused and isinstance(item.get("content"), list):
        item["content"] = [without(piece, refused) for piece in item["content"]]
    return item


def replayable(items: list[Json]) -> list[Json]:
    """The API refuses reasoning with no item after it, and any that it would have to look up."""
    while items and items[-1]["type"] == "reasoning":
        items.pop()
    kept = [
        item
        for item in items
        if item["type"] != "reasoning" or item.get("encrypted_content") or item.get("content")
    ]
    if len(kept) == len(items):
        return items
    # An item's id ties it to the reasoning that is now missing.
    return [without(i, ("id",)) if i["type"] in _TIED_TO_REASONING else i for i in kept]
