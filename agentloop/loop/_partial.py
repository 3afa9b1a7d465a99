"""Reads a typed answer while it arrives."""

from pydantic_core import from_json

from agentloop.events import PartialOutput

# Parsing again only after this much growth keeps the time linear in the answer.
GROWTH = 1 / 16
ALWAYS_BELOW_CHARACTERS = 1000


class PartialAnswer:
    """The text of one attempt. If the answer is `wrapped`, it stands under the key "value"."""

    def __init__(self, wrapped: bool) -> None:
        self._wrapped = wrapped
        self._pieces: list[str] = []
        self._length = self._parsed_length = 0
        self._last: object = None

    def add(self, text: str) -> PartialOutput | None:
        """Take the next piece, and give the answer so far if it is time for another."""
        self._pieces.append(text)
        self._length += len(text)
        is_due = self._length >= self._parsed_length * (1 + GROWTH)
        return self.read() if is_due or self._length < ALWAYS_BELOW_CHARACTERS else None

    def read(self) -> PartialOutput | None:
        """The answer so far, if it has changed."""
        text, self._parsed_length = "".join(self._pieces), self._length
        try:
            answer = from_json(text[text.index("{") :], allow_partial="trailing-strings")
        except ValueError:
            return None
        answer = answer.get("value") if self._wrapped else answer or None
        if answer is None or answer == self._last:
            return None
        self._last = answer
        return PartialOutput(answer)
