"""Finds a typed answer among what a model wrote around it: thoughts, prose, fences and citations.

A value is taken whole or not at all. No piece of a broken or larger value is ever the answer, and
of two different answers neither is.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic_core import from_json

from agentloop.errors import OutputInvalid
from agentloop.record import Json

_THOUGHT_TAGS = r"(?:\w+:)?(?:think|thinking|thought|reasoning|scratchpad)"
_THOUGHT_START = rf"<{_THOUGHT_TAGS}>|\[THINK\]|◁think▷"
_THOUGHT_END = rf"</{_THOUGHT_TAGS}>|\[/THINK\]|◁/think▷"
_LEADING_THOUGHTS = re.compile(rf"(?:\s*(?:{_THOUGHT_START}).*?(?:{_THOUGHT_END}|\Z))*", re.DOTALL)

# Claude's tags go around the cited words. OpenAI's two kinds of marker follow them.
_CITATION = re.compile(
    r"(?P<open><(?:\w+:)?cite index=[^<>]{1,200}>)|(?P<close></(?:\w+:)?cite>)"
    r"| ?(?:\ue200|\\ue200)(?:file)?cite.{1,300}?(?:\ue201|\\ue201)| ?【[\d:]+†[^】]{0,200}】"
)

_STRING = r'"(?:[^"\\]|\\.)*+"'
_VALUE_START = re.compile(
    rf"(?P<thought_start>{_THOUGHT_START})|(?P<thought_end>{_THOUGHT_END})"
    rf"|\{{(?=\s*(?:{_STRING}\s*:|[}}'“]|/[/*]|\w+\s*:))"
    r'|\[(?=\s*(?:[-\d"{\[\]]|true|false|null))'
)
_IN_VALUE = re.compile(rf"{_STRING}?|[][{{}}]|(?P<stop>```|{_THOUGHT_END})", re.DOTALL)
_SLIP = re.compile(rf"({_STRING}?)|,(?=\s*[]}}])", re.DOTALL)
_ESCAPES = {code: f"\\u{code:04x}" for code in range(32)}
_BROKEN = object()


class _Candidate(NamedTuple):
    """JSON text and its value. It stands apart if it has lines of its own, or ends the reply."""

    text: str
    value: Any
    stands_apart: bool


def find_answer(reply: str, schema: Json, validate: Callable[[str], Any]) -> Any:
    """What `validate` makes of the JSON that answers `schema`. Raises `OutputInvalid`."""
    reply = _without_citations(reply)
    if thoughts := _LEADING_THOUGHTS.match(reply):
        reply = reply[thoughts.end() :]
    *earlier, last = _likeliest(_candidates(reply.strip()), schema)
    answer = validate(last.text)
    for other in earlier:
        if other.value != last.value and _fits(other, validate):
            raise OutputInvalid("It holds several different answers, where one is wanted.")
    return answer


def _fits(candidate: _Candidate, validate: Callable[[str], Any]) -> bool:
    try:
        validate(candidate.text)
    except OutputInvalid:
        return False
    return True


def _without_citations(text: str) -> str:
    """HTML has a `<cite>` too, so a closing tag goes only with an opening tag that went."""
    unclosed = 0

    def remove(found: re.Match[str]) -> str:
        nonlocal unclosed
        if found["close"] and not unclosed:
            return found[0]
        unclosed += bool(found["open"]) - bool(found["close"])
        return ""

    return _CITATION.sub(remove, text)


def _candidates(text: str) -> list[_Candidate]:
    """The outermost objects and lists outside any thoughts, or else the whole text."""
    whole = _candidate(re.sub(r"\A```(?:json\b|\w*\n)?|```\Z", "", text), stands_apart=True)
    if whole.value is not _BROKEN:
        return [whole]
    found: list[_Candidate] = []
    position = before_thought = 0
    while start := _VALUE_START.search(text, position):
        if start["thought_start"]:
            before_thought, position = len(found), start.end()
            continue
        if start["thought_end"]:  # it may have no opening tag, if a chat template wrote that
            del found[before_thought:]
            position = start.end()
            continue
        position = _end_of_value(text, start.start())
        before, after = (
            text[max(0, start.start() - 40) : start.start()],
            text[position : position + 40],
        )
        opens_line = re.search(r"(?:\n|```\w*)[ \t]*\Z", before) or not before
        has_lines = bool(opens_line and re.match(r"[ \t]*(?:[\r\n]|```|\Z)", after))
        # Within a sentence, a list such as [1] is more often a footnote than an answer.
        if start[0] == "{" or has_lines or re.match(r"\[\s*\{", text[start.start() : position]):
            found.append(_candidate(text[start.start() : position], has_lines or not after))
    return found or [whole]


def _end_of_value(text: str, start: int) -> int:
    """Where the brackets balance. A value that is never closed ends with its fence or the text."""
    depth = 0
    for token in _IN_VALUE.finditer(text, start):
        if token["stop"]:
            return token.start()
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if depth == 0:
            return token.end()
    return len(text)


def _candidate(text: str, stands_apart: bool) -> _Candidate:
    for reading in _readings(text):
        with suppress(ValueError):
            return _Candidate(reading, from_json(reading), stands_apart)
    return _Candidate(text, _BROKEN, stands_apart)


def _readings(text: str) -> Iterator[str]:
    """The text, and then without two slips that have one meaning: raw newlines and last commas."""
    yield text
    yield _SLIP.sub(lambda found: (found[1] or "").translate(_ESCAPES), text)


def _likeliest(candidates: list[_Candidate], schema: Json) -> list[_Candidate]:
    """Those that name the schema's properties, and of those the ones that stand apart."""
    names = schema.get("properties", {})
    if names and "properties" not in names:
        # Where every property is optional, the schema itself would pass for an answer.
        candidates = [each for each in candidates if not _repeats_schema(each.value, names)]
        if not candidates:
            raise OutputInvalid("It repeats the schema, where a value that fits it is wanted.")
    related = [each for each in candidates if _mentions(each, names)] or candidates
    return [each for each in related if each.stands_apart] or related


def _repeats_schema(value: Any, names: Json) -> bool:
    properties = value.get("properties") if isinstance(value, dict) else None
    return isinstance(properties, dict) and properties.keys() == names.keys()


def _mentions(candidate: _Candidate, names: Json) -> bool:
    if isinstance(candidate.value, dict):
        return not candidate.value.keys().isdisjoint(names)
    return any(name in candidate.text for name in names)
