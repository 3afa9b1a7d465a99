"""Joins the fragments of streamed tool calls, however a server splits, repeats or pre-fills them.

The API says that `index` tells calls apart. Some servers give every call the index 0, or none, or
each fragment a new one, and they treat ids in the same ways. Where two readings remain, fragments
are joined: a wrong join is refused as a bad call, while a wrong split runs a tool.
"""

from pydantic_core import from_json, to_json

from agentloop.events import ToolCallDelta
from agentloop.wire import Json, join_arguments

_EMPTY = "{}"


class StreamedCall:
    """One call, as far as it has arrived."""

    def __init__(self, index: int) -> None:
        self.index, self.id, self.name = index, "", ""
        self.unshown, self.shown = "", False
        self.pieces: list[str] = []
        self.prefilled = False
        self.extra_content: Json | None = None

    def add_name(self, name: str) -> None:
        """Take a repeat of the name, a longer form of it, or its next piece."""
        self.name = name if name.startswith(self.name) else self.name + name

    def show(self) -> list[ToolCallDelta]:
        """The arguments that no delta has held yet, once the call has a name."""
        if not (self.unshown and self.name):
            return []
        text, self.unshown, self.shown = self.unshown, "", True
        return [ToolCallDelta(text, self.index, self.name, self.id)]

    def is_closed(self) -> bool:
        """Whether its arguments are a whole object."""
        if not (self.pieces and self.pieces[-1].rstrip().endswith("}")):
            return False
        return _is_object(self._text())

    def whole(self) -> Json:
        """The call as a plain reply would hold it."""
        function = {"name": self.name, "arguments": self._text()}
        return {"id": self.id, "function": function, "extra_content": self.extra_content}

    def _text(self) -> str:
        # Some servers break off, and then send the whole of the arguments in the last fragment.
        *earlier, last = self.pieces or [""]
        restarted = last.startswith("".join(earlier)) and not _is_object("".join(self.pieces))
        return join_arguments([last] if restarted else self.pieces)


class CallJoiner:
    """Sorts the fragments of one reply into `calls`."""

    def __init__(self) -> None:
        self.calls: list[StreamedCall] = []
        self._latest: dict[tuple[int | None, str | None], StreamedCall] = {}

    def add(self, fragment: Json) -> list[ToolCallDelta]:
        """Take a fragment, and give what it adds to its call's arguments."""
        index, call_id = fragment.get("index"), fragment.get("id") or ""
        function = fragment.get("function") or {}
        name, text = function.get("name") or "", function.get("arguments")
        if not isinstance(text, str):
            text = "" if text is None else to_json(text).decode()
        if not (call_id or name or text or fragment.get("extra_content")):
            return []  # some servers pad a stream with empty entries
        call = self._latest.get((index, call_id)) or self._latest.get((index, None))
        if call is None and self.calls and _runs_on(self.calls[-1], call_id, name, text):
            call = self.calls[-1]
        if call is None or _starts_another(call, call_id, name, text):
            self.calls.append(call := StreamedCall(len(self.calls)))
        call.id = call.id or call_id
        self._latest[index, None] = self._latest[index, call_id or None] = call
        call.extra_content = fragment.get("extra_content") or call.extra_content
        if name:
            call.add_name(name)
        if name and text.strip() == _EMPTY and not call.pieces:
            call.prefilled = True  # the real arguments may follow
        elif text:
            if not (_opens(text) and call.is_closed()):
                call.unshown += text
            call.pieces.append(text)
        return call.show()

    def finish(self) -> list[ToolCallDelta]:
        """The deltas of the calls that turned out to have no arguments."""
        for call in self.calls:
            if not (call.shown or call.unshown):
                call.unshown = _EMPTY
        return [delta for call in self.calls for delta in call.show()]

    def whole(self) -> list[Json]:
        """The calls, as a plain reply would hold them."""
        found: dict[object, Json] = {}
        for call in self.calls:
            if call.name or call.pieces:
                whole = call.whole()
                # A call may come again under another index, with its id and all else the same.
                found.setdefault((call.id or call.index, *whole["function"].values()), whole)
        return list(found.values())


def _runs_on(last: StreamedCall, call_id: str, name: str, text: str) -> bool:
    """Whether a fragment at a new index is more of the last call."""
    if name:
        return name == last.name and _is_midway(last, text)
    return call_id in ("", last.id) and not last.is_closed()


def _starts_another(call: StreamedCall, call_id: str, name: str, text: str) -> bool:
    if call_id and call.id and call_id != call.id:
        if name:
            only_announced = text and not (call.pieces or call.prefilled)
            return name != call.name or not (only_announced or _is_midway(call, text))
        return _opens(text) and call.is_closed()
    if not (name and call.name):
        return False
    if not call.id:  # nothing but a finished call says that the next one has begun
        return (call.prefilled and not call.pieces) or call.is_closed()
    if name != call.name:
        return bool(call.pieces or (call.prefilled and call_id))
    # One id for two calls of a tool shows in their different arguments.
    if not (_is_object(text) and text.strip() != _EMPTY and call.is_closed()):
        return False
    return bool(from_json(text) != from_json(call.whole()["function"]["arguments"]))


def _is_midway(call: StreamedCall, text: str) -> bool:
    return bool(call.pieces and text) and not _opens(text) and not call.is_closed()


def _opens(text: str) -> bool:
    return text.lstrip().startswith("{")


def _is_object(text: str) -> bool:
    try:
        return _opens(text) and isinstance(from_json(text), dict)
    except ValueError:
        return False


def without_repeats(arguments: object) -> object:
    """A plain reply's arguments, which a gateway may have joined from repeated fragments."""
    return join_arguments([arguments]) if isinstance(arguments, str) else arguments
