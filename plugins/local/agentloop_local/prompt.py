"""Turns a request into a prompt, through the model's own chat template.

The template comes with the model file, so it runs in a sandbox. Only it can put special tokens
in a prompt: where anyone else's text spells one, that text is tokenised in two pieces.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from time import strftime
from typing import Any, NoReturn

from agentloop.errors import ConfigurationError
from agentloop.provider import ModelRequest
from agentloop.transcript import MediaPart, Message, ToolCallPart, ToolResultPart
from agentloop.wire import Json, Rebuilder, schema_in_prompt
from agentloop_local.facts import Facts
from agentloop_local.syntax import NATIVE, PROMPTED

_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")  # Mistral's templates refuse any other
# These tags mark the assistant's text for training, and render what they enclose.
_TRAINING_TAG = re.compile(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})")
_PERSONA = "You are a helpful assistant."
_ANSWER_NOW = "If that is all you need, write your final answer now, as one JSON object."
_TOOLS = """You can call these functions:
<tools>{tools}</tools>

To call functions, reply in this form, with nothing else:
<tool_call>[{{"name": "function_name", "arguments": {{"parameter": "value"}}}}]</tool_call>

Once you have a function's result, answer in plain words. If no function helps, just answer."""


class Template:
    """A model's chat template, and what it turned out to support.

    Attributes:
        syntax: How the model writes tool calls. It is `PROMPTED` if the template has no tools.
        can_think: Whether the template lets thinking be switched on and off.
    """

    def __init__(self, facts: Facts) -> None:
        self._facts, self._render = facts, _compile(facts)
        self._seam = f"x{os.urandom(8).hex()}"  # plain enough to pass through any filter
        tokens = "|".join(map(re.escape, sorted(facts.special, key=len, reverse=True)))
        self._forged = re.compile(f"(?={tokens})(?s:.)")
        self._pieces = re.compile(f"{self._seam}|({tokens})")
        self.can_think = "enable_thinking" in facts.template

        mark, ask = self._seam, {"role": "user", "content": "Hello"}
        # Some templates keep the system prompt only while the user has the last word.
        turns = [{"role": "system", "content": mark}, ask, {"role": "assistant", "content": "Hi"}]
        self._has_system = mark in self._trial(turns)
        call = ToolCallPart(id="a" * 9, tool_name=mark, arguments={"n": 1})
        tool = {"name": mark, "description": f"{mark}!", "parameters": {"type": "object"}}
        trial = self._trial([ask, _native_calls("", [call])], [_function(tool)])
        known = (form for form in NATIVE if form.writes(trial, mark) and f"{mark}!" in trial)
        self.syntax = next(known, PROMPTED)

    def render(self, request: ModelRequest, *, think: bool | None = None) -> str:
        """The prompt, in a form that only `tokens` should be given."""
        offered = () if request.tool_choice == "none" else request.tools
        tools = [_function(tool.model_dump(exclude={"strict"})) for tool in offered]
        system = schema_in_prompt(request).system
        if self.syntax is PROMPTED:
            # SmolLM2 answers worse under the system prompt that its template would supply.
            listing = [_TOOLS.format(tools=_to_json(tools))] if tools else []
            system, tools = "\n\n".join([system or _PERSONA, *listing]), []
        role = "system" if self._has_system else "user"
        turns = [{"role": role, "content": system}] if system else []
        rebuilder = Rebuilder(_CALL_ID)
        turns += self._turns(map(rebuilder.rebuild, request.messages))
        if request.output_schema and self.syntax is PROMPTED:
            # Barred from prose, a small model would sooner repeat its call than write JSON.
            answered = any(message.tool_results for message in request.messages[-1:])
            turns += [{"role": "user", "content": _ANSWER_NOW}] if answered else []
        options = {} if think is None else {"enable_thinking": think}
        prompt = self._render(self._defused(_merged(turns)), self._defused(tools), **options)
        bos = self._facts.bos if self._facts.add_bos else ""
        return bos + prompt.removeprefix(bos)

    def tokens(self, prompt: str, encode: Callable[[str], Iterable[int]]) -> Iterator[int]:
        """A rendered prompt's tokens. `encode` is given only text that spells no special token."""
        for place, piece in enumerate(self._pieces.split(prompt)):
            if piece:
                yield from [self._facts.special[piece]] if place % 2 else encode(piece)

    def _trial(self, turns: list[Json], tools: list[Json] | None = None) -> str:
        try:
            return self._render(turns, tools)
        except ConfigurationError:
            return ""

    def _defused(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._forged.sub(rf"\g<0>{self._seam}", value)
        if isinstance(value, dict):
            return {self._defused(key): self._defused(item) for key, item in value.items()}
        return list(map(self._defused, value)) if isinstance(value, list | tuple) else value

    def _turns(self, messages: Iterable[Message]) -> Iterator[Json]:
        waiting: dict[str, ToolCallPart] = {}
        for message in messages:
            _refuse_media(message)
            text, calls = message.text, message.tool_calls
            for result in message.tool_results:
                if result.call_id in waiting:
                    yield _native_calls("", [waiting.pop(result.call_id)])
                yield _prompted_result(result) if self.syntax is PROMPTED else _result(result)
            if calls and self.syntax is PROMPTED:
                listed = _to_json([{"name": c.tool_name, "arguments": c.arguments} for c in calls])
                text += f"{PROMPTED.opener}{listed}{PROMPTED.closer}"
            elif calls and self.syntax.opener:
                yield _native_calls(text, calls)
                continue
            elif calls:  # this form has one call in a turn, so each stands before its result
                waiting = {call.id: call for call in calls}
            if text:
                yield {"role": message.role, "content": text}


def _refuse_media(message: Message) -> None:
    for part in message.content:
        if isinstance(part, MediaPart):
            raise ConfigurationError(
                f"The provider local reads only text. Use another provider for this {part.type}."
            )


def _function(definition: Json) -> Json:
    return {"type": "function", "function": definition}


def _native_calls(text: str, calls: list[ToolCallPart]) -> Json:
    items = [
        {"id": call.id, **_function({"name": call.tool_name, "arguments": call.arguments})}
        for call in calls
    ]
    return {"role": "assistant", "content": text, "tool_calls": items}


def _result_text(result: ToolResultPart) -> str:
    """A tool's media becomes a note, or it would block every later turn."""
    notes = [f"[The {part.type} is not shown: the model reads only text.]" for part in result.media]
    return "\n".join(filter(None, (result.content, *notes)))


def _result(result: ToolResultPart) -> Json:
    content = f"Error: {_result_text(result)}" if result.is_error else _result_text(result)
    return {"role": "tool", "tool_call_id": result.call_id, "content": content}


def _prompted_result(result: ToolResultPart) -> Json:
    verb = "failed" if result.is_error else "returned"
    content = f"The function {result.tool_name} {verb}: {_result_text(result)}"
    return {"role": "user", "content": content}


def _merged(turns: list[Json]) -> list[Json]:
    """Join neighbours of one role, because many templates insist that roles alternate."""
    merged: list[Json] = []
    for turn in turns:
        if (
            merged
            and merged[-1].keys() == {"role", "content"}
            and merged[-1]["role"] == turn["role"]
        ):
            texts = merged.pop()["content"], turn["content"]
            turn = {**turn, "content": "\n\n".join(filter(None, texts))}
        merged.append(turn)
    return merged


def _to_json(value: object, **options: Any) -> str:
    """Unlike Jinja's own filter, this writes JSON as models saw it in training: unescaped."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _compile(facts: Facts) -> Callable[..., str]:
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(reason: object) -> NoReturn:
        raise TemplateError(str(reason))

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=refuse, strftime_now=lambda form: strftime(form))
    sandbox.globals.update(bos_token=facts.bos, eos_token=facts.eos, add_generation_prompt=True)
    try:
        template = sandbox.from_string(_TRAINING_TAG.sub(r"\1with\2", facts.template))
    except TemplateError as error:
        raise ConfigurationError(f"The model's chat template is not valid: {error}") from None

    def render(turns: list[Json], tools: list[Json] | None, **options: object) -> str:
        try:
            return template.render(messages=turns, tools=tools or None, **options)
        except Exception as error:
            message = f"The model's chat template refused the conversation: {error}"
            raise ConfigurationError(message) from None

    return render
