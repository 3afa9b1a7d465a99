"""Finds a tool call that a server left in the text, because it could not parse the model's markup.

Such a call is never run: text can be quoted from anywhere, and only the server saw the tokens.
Parsers also fail now and then, so the model gets one error result, and only a second such reply in
a row fails the request.
"""

import re
from collections.abc import Sequence
from itertools import islice

from agentloop.errors import ResponseInvalid, logger
from agentloop.provider import ModelRequest
from agentloop.transcript import Part
from agentloop.wire import Decoded, tool_call

_MARKUP = (
    r"<(\w+:)?tool_?calls?>|<\|tool_call\w*\|?>"  # Qwen, Hermes, GLM, MiniMax, Kimi, Granite
    r"|<function[= ]|<function_calls?>|<invoke name=|<\|python_tag\|>"  # Llama, Qwen Coder
    r"|\[TOOL_CALLS\]|\[TOOL_REQUEST\]"  # Mistral, LM Studio
    r"|<[|\uff5c](tool\u2581call|DSML)"  # DeepSeek
    r"|to=functions\."  # gpt-oss
)
# Llama writes a call as its whole reply, in JSON or as Python.
_WHOLE_REPLY = (
    r'\s*(```\w*\s*)?\[?\s*\{\s*("type"[^,]{1,20},\s*)?"name"\s*:\s*"(?P<name>[\w-]+)"\s*,'
    r'\s*(?P<mark>"(arguments|parameters)")\s*:',
    r"\s*\[(?P<mark>(?P<name>[\w-]+)\()(\w+=.*)?\)\]\s*$",
)
_QUOTED = r"```.*?```|`[^`\n]*`"
_NAME_FOLLOWS_WITHIN = 200
_MAX_MARKS = 100

CALL_IN_TEXT = "call_in_text"
"""Marks, in `Origin.state`, a turn whose call the server never saw."""

_ADVICE = (
    "The model wrote a call of {name} as text, so it was not run. Switch on the server's tool "
    "parser: --enable-auto-tool-choice and --tool-call-parser for vLLM, --tool-call-parser for "
    "SGLang, --jinja for llama-server, or a model whose template has tools for Ollama."
)


def with_call_in_text_failed(decoded: Decoded, request: ModelRequest) -> Decoded:
    """The reply, with a call that cannot run in the place of one that stands in its text."""
    if (name := _called_in_text(decoded.content, request)) is None:
        return decoded
    advice = _ADVICE.format(name=name)
    before = next((m.origin for m in reversed(request.messages) if m.role == "assistant"), None)
    if before and before.state.get(CALL_IN_TEXT):
        raise ResponseInvalid(advice)
    logger.warning(advice)
    failed = tool_call(None, name, "(written as text, and not as a tool call)", set())
    state = {**(decoded.state or {}), CALL_IN_TEXT: True}
    return decoded._replace(content=[*decoded.content, failed], state=state)


def _called_in_text(content: Sequence[Part], request: ModelRequest) -> str | None:
    if not request.tools or request.tool_choice == "none":
        return None
    if any(part.type == "tool_call" for part in content):
        return None
    text = "".join(part.text for part in content if part.type == "text")
    # A call that the model begins before it closes its thinking leaves no text at all.
    text = text.strip() or "".join(part.text for part in content if part.type == "thinking")
    offered, system = {tool.name for tool in request.tools}, request.system or ""
    for mark, names in _suspects(text):
        # A form that the system prompt shows is one that the program asked for.
        if mark not in system and (name := next((n for n in names if n in offered), None)):
            return name
    return None


def _suspects(text: str) -> list[tuple[str, list[str]]]:
    """Each piece of markup, with the words after it."""
    wholes = [re.match(form, text, re.DOTALL) for form in _WHOLE_REPLY]
    found = [(whole["mark"], [whole["name"]]) for whole in wholes if whole]
    if re.search(_MARKUP, text, re.IGNORECASE):
        text = re.sub(_QUOTED, "", text, flags=re.DOTALL)
        for mark in islice(re.finditer(_MARKUP, text, re.IGNORECASE), _MAX_MARKS):
            after = text[mark.end() : mark.end() + _NAME_FOLLOWS_WITHIN]
            found.append((mark[0], re.findall(r"[\w-]+", after)))
    return found
