"""Joins the fragments in which a call's arguments were streamed."""

import json
from collections.abc import Sequence
from itertools import pairwise

from agentloop.wire._json import check_values

_DECODER = json.JSONDecoder()


def join_arguments(pieces: Sequence[str]) -> str:
    """The arguments of one call, however a server split, repeated or pre-filled them.

    Pieces that give no single meaning are joined as they came, so the call fails as invalid JSON.
    """
    joined = "".join(pieces)
    check_values(joined.encode(errors="replace"))
    values = _values(joined)
    if values is None:
        # Some servers send all that they have so far, each time.
        growing = all(later.startswith(earlier) for earlier, later in pairwise(pieces))
        return pieces[-1] if growing else joined
    meant = [(value, text) for value, text in values if value != {}] or values
    return meant[0][1] if meant and all(value == meant[0][0] for value, _ in meant) else joined


def _values(text: str) -> list[tuple[object, str]] | None:
    """Each JSON value that stands in `text`, with its own text. None if anything else does."""
    values: list[tuple[object, str]] = []
    start = 0
    while start < len(text):
        if text[start].isspace():
            start += 1
            continue
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError):
            return None
        values.append((value, text[start:end]))
        start = end
    return values
