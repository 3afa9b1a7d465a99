"""Reads from a server's refusal what to send differently. The result is a change to its `Quirks`.

A change holds for the life of the client, so each needs words that name its cause, and one about
a field applies only if the request had that field.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

from agentloop.errors import ContextLengthExceeded, ProviderError
from agentloop.provider import ModelRequest
from agentloop_openai.quirks import NINE_CHARACTERS, UNSIGNED_CALL, Quirks

MAX_TOKENS_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# A refusal of a smaller allowance is unlikely to mean that it is too large.
_SMALLEST_USUAL_LIMIT = 2048

_UNKNOWN_FIELD = (
    r"unsupported|not supported|n[o']t support|unknown|unrecogni[sz]ed|unexpected|extra.forbidden"
    r"|extra inputs|not (permitted|allowed)|additional propert|deprecated|cannot find field"
)
# Fields that no answer depends on, each with the words that blame it.
_OPTIONAL_FIELDS = {
    "stream_options": r"stream_options|include_usage",
    "prompt_cache_key": r"prompt_cache_key",
    "prompt_cache_options": r"prompt_cache_options",
    "include": r"encrypted content is not supported|\binclude['\"`]|reasoning\.encrypted_content",
    "store": r"\bstore['\"`]|(parameter|argument|field).{0,20}\bstore\b",
    "temperature": r"temperature",
    "parallel_tool_calls": r"parallel.tool.calls",
}
# Fields of a server's own replies, or our markers, that it may refuse inside a request.
_HISTORY_FIELDS = (
    r"\b(reasoning_content|reasoning_details|extra_content|prompt_cache_breakpoint)\b"
    r"|(?:messages|input)\b.{0,80}?['\"`.](reasoning|status|phase|logprobs|annotations|id)['\"`:]"
)
_BY_WORDING: dict[str, dict[str, Any]] = {
    r"must have stream=true|only supports? stream|for non-streaming calls"
    r"|stream must be (set to )?true": {"always_stream": True},
    r"role .user. after role .tool|roles must alternate|successive user"
    r"|expected last role user or tool": {"user_after_tool": False},
    r"system (role|messages?) (is |are )?not supported|does not support .system"
    r"|developer instruction is not enabled": {"system_role": False},
    r"tool call id.{0,80}length of 9": {"call_id": NINE_CHARACTERS},
    r"missing a thought.signature": {"foreign_call": UNSIGNED_CALL},
    r"invalid content part type: file": {"documents": "image_url"},
    r"tool.{0,60}content.{0,40}(empty|at least 1)|content.{0,40}empty.{0,40}tool": {
        "blank_result": "(no output)"
    },
}
# Fields that some servers demand on every turn of the assistant.
_DEMANDED = {
    r"reasoning_content.{0,60}(missing|passed back|required)|missing.{0,20}reasoning_content": {
        "reasoning_content": " "
    },
    r"\bcontent\b.{0,40}(required|missing)|(missing|required|no attribute).{0,30}\bcontent\b": {
        "content": ""
    },
}

_NAMES_THE_LIMIT = r"max_\w*tokens|maxoutputtokens|max(imum)? (output |completion )?tokens"
_STATED_LIMIT = (
    r"(?:\[1, ?|at most |less than or equal to .?|<= ?|between 1 and |tokens > |\d > "
    r"|(?:model limit|maximum(?: value)?(?: allowed)?) (?:of|is) |not exceed )(\d{3,})"
)
# Limits on the prompt and the reply together.
_STATED_WINDOW = (
    r"(?:maximum context length (?:is|of) |max_model_len=(?:\w+=)?|\(tpm\): limit "
    r"|max_new_tokens. must be <= |model token limit: )(\d+)"
)


def likely_quirks(
    error: ProviderError, request: ModelRequest, sent: Collection[str], quirks: Quirks
) -> Iterator[Quirks]:
    """The quirks that may explain a refusal, likeliest first. `sent` names the request's fields."""
    words = str(error).lower()
    if isinstance(error, ContextLengthExceeded):
        window = re.search(_STATED_WINDOW, words)
        if window and int(window[1]) <= (request.max_tokens or 0):
            yield quirks._replace(no_limit_from=int(window[1]))
        return
    for wording, changes in _BY_WORDING.items():
        if re.search(wording, words):
            yield quirks._replace(**changes)
    yield from _about_max_tokens(words, request.max_tokens or 0, sent, quirks)
    yield from _about_effort(words, request, quirks)
    if re.search(_UNKNOWN_FIELD, words):
        for name, wording in _OPTIONAL_FIELDS.items():
            if name in sent and re.search(wording, words):
                yield quirks.refusing(name)
        for match in re.finditer(_HISTORY_FIELDS, words):
            yield quirks._replace(
                refused_in_history={*quirks.refused_in_history, match[match.lastindex or 1]}
            )
    elif any(message.role == "assistant" for message in request.messages):
        for wording, fields in _DEMANDED.items():
            if re.search(wording, words):
                yield quirks._replace(foreign_turn={**quirks.foreign_turn, **fields})
    if "temperature" in sent and re.search(r"temperature.{0,40}only|only.{0,60}temperature", words):
        yield quirks.refusing("temperature")


def _about_max_tokens(
    words: str, allowance: int, sent: Collection[str], quirks: Quirks
) -> Iterator[Quirks]:
    field = next((name for name in MAX_TOKENS_FIELDS if name in sent), None)
    if field is None or not re.search(_NAMES_THE_LIMIT, words):
        return
    stated = [int(number) for number in re.findall(_STATED_LIMIT, words)]
    if stated and stated[0] < allowance:
        yield quirks._replace(max_tokens=stated[0])
    elif field in words and re.search(_UNKNOWN_FIELD, words) and str(allowance) not in words:
        yield quirks.refusing(field)
    elif allowance > _SMALLEST_USUAL_LIMIT and _may_be_too_large(words):
        yield quirks._replace(no_limit_from=min(allowance, quirks.no_limit_from))


def _may_be_too_large(words: str) -> bool:
    names_it = re.search(r"max_?\w*tokens", words)
    return bool(names_it) and not re.search(r"budget|at least|minimum", words)


def _about_effort(words: str, request: ModelRequest, quirks: Quirks) -> Iterator[Quirks]:
    effort = request.reasoning_effort
    if request.tools and re.search(r"tools with reasoning_effort", words):
        yield quirks._replace(tools_need_no_effort=True)
    elif effort and re.search(r"reasoning.summar", words):
        yield quirks.refusing("reasoning.summary")
    elif effort and re.search(
        rf"reasoning.?effort|reasoning is mandatory|support (thinking|reasoning)|think value"
        rf"|unsupported value: .{effort}\b|parameter: .reasoning\b",
        words,
    ):
        yield quirks.refusing(f"reasoning_effort={effort}")
