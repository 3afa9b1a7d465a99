"""Elicitation: what a server asks the user in the middle of a call, and a form in plain text."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from threading import Lock
from typing import Any

from pydantic import TypeAdapter

from agentloop.record import Json

Answer = Mapping[str, Any] | bool | None
"""The values of the form; True to agree, with its defaults; False to decline; None to cancel."""

_READERS = {"integer": int, "number": float, "boolean": bool}


@dataclass(frozen=True)
class Question:
    """What a server wants from the user. All but `server` is the server's own text.

    Attributes:
        server: Its name in the config.
        message: What it asks, and why.
        schema: A flat JSON Schema of the values that it wants.
        url: A page for the user to visit, in place of a form.
    """

    server: str
    message: str
    schema: Json = field(default_factory=dict)
    url: str | None = None

    @property
    def fields(self) -> dict[str, Json]:
        """The schema of each value, by name."""
        return dict(self.schema.get("properties") or {})


OnQuestion = Callable[[Question], Answer | Awaitable[Answer]]


class TextForm:
    """An `on_question` that asks line by line, one question at a time.

    Args:
        say: Shows a line. It holds the server's text, so it must not be obeyed as markup.
        ask: Shows a prompt and reads a line. It raises `EOFError` to cancel the question.
    """

    def __init__(self, say: Callable[[str], object], ask: Callable[[str], Awaitable[str]]) -> None:
        self._say, self._ask, self._busy = say, ask, Lock()

    async def __call__(self, question: Question) -> Answer:
        """Ask for consent, and then for each value."""
        # Each server has an event loop of its own, so no asyncio lock can serve them all.
        while not self._busy.acquire(blocking=False):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        try:
            return await self._fill(question)
        except EOFError:
            return None
        finally:
            self._busy.release()

    async def _fill(self, question: Question) -> Answer:
        self._say(f"The MCP server {question.server} asks: {question.message}")
        if question.url:
            self._say(f"If you trust this page, open it in your browser: {question.url}")
        consent = "Answer it?" if question.fields else "Go on?"
        if (await self._ask(f"{consent} [y/N] ")).strip().lower() not in ("y", "yes"):
            return False
        values = {}
        for name, schema in question.fields.items():
            is_required = name in (question.schema.get("required") or ())
            if (value := await self._value(name, schema, is_required)) is not None:
                values[name] = value
        return values

    async def _value(self, name: str, schema: Json, is_required: bool) -> Any:
        from jsonschema import Draft202012Validator  # slow to import
        from referencing import Registry

        validator = Draft202012Validator(schema, registry=Registry())
        choices, default = _choices(schema.get("items") or schema), schema.get("default")
        if description := schema.get("description"):
            self._say(description)
        for number, title in enumerate(choices.values(), 1):
            self._say(f"  {number}. {title}")
        while text := await self._line(name, schema, is_required and default is None):
            try:
                value = _read(text, schema, choices)
            except ValueError:
                self._say(f"That is no {schema['type']}.")
                continue
            if (problem := next(validator.iter_errors(value), None)) is None:
                return value
            self._say(f"{problem.message}.")
        return default

    async def _line(self, name: str, schema: Json, is_required: bool) -> str:
        hint = {"boolean": " (y/n)", "array": " (with commas)"}.get(schema.get("type", ""), "")
        default = f" [{schema['default']}]" if "default" in schema else ""
        prompt = f"{schema.get('title') or name}{hint}{default}: "
        while not (text := (await self._ask(prompt)).strip()) and is_required:
            self._say("This one is required.")
        return text


def _choices(schema: Json) -> dict[str, str]:
    """Each value that may be picked, with its title."""
    values = schema.get("enum") or ()
    titled = schema.get("oneOf") or schema.get("anyOf") or ()
    choices = dict(zip(values, schema.get("enumNames") or values, strict=False))
    return choices | {each["const"]: each.get("title", each["const"]) for each in titled}


def _read(text: str, schema: Json, choices: dict[str, str]) -> Any:
    kind = schema.get("type")
    if kind in _READERS:
        return TypeAdapter(_READERS[kind], config={"allow_inf_nan": False}).validate_python(text)
    # A choice is picked by its value, or else by its title or its number.
    picks = {str(number): value for number, value in enumerate(choices, 1)}
    picks |= {title: value for value, title in choices.items()} | {v: v for v in choices}
    if kind == "array":
        return [picks.get(word, word) for word in map(str.strip, text.split(",")) if word]
    return picks.get(text, text)
