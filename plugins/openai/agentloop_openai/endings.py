"""Decides how a reply ended, and above all whether its calls are whole.

A call with blank arguments would run on its tool's defaults, so it needs the server's word that
the reply is finished.
"""

import re
from collections.abc import Sequence

from agentloop.errors import ContextLengthExceeded
from agentloop.provider import ModelRequest, StopReason, Usage
from agentloop.transcript import Part, ToolCallPart

_WINDOW_IS_FULL = r"model_length|context_(window|length)"
_CALLED = r"tool_calls?|tool_use|function_call"

# Every vendor has words of its own, and gateways pass them on. The first match counts.
_STOP_REASONS = {
    # ModelResponse makes it TOOL_USE if there is a call.
    rf"^(stop|eos|eos_token|end|end_turn|completed?|finished|normal|{_CALLED})$": (
        StopReason.END_TURN
    ),
    r"^stop_sequence$": StopReason.STOP_SEQUENCE,
    rf"length$|max_\w*tokens?|token_limit|{_WINDOW_IS_FULL}": StopReason.MAX_TOKENS,
    r"error|fail|abort|cancel|interrupt|time_?out|overload|insufficient|malformed"
    r"|unexpected_tool_call|too_many_tool_calls|missing_thought_signature": StopReason.ERROR,
    r"filter|sensitive|safety|refusal|recitation|prohibited|block|guardrail|moderation|spii"
    r"|model_armor": StopReason.REFUSAL,
}


def stop_reason(word: object) -> StopReason:
    """What a server's word for the end of a reply means."""
    for wording, reason in _STOP_REASONS.items():
        if re.search(wording, str(word).lower()):
            return reason
    return StopReason.UNKNOWN


def is_normal(word: object) -> bool:
    """Whether a word reports no cut, failure or refusal."""
    return stop_reason(word) in (StopReason.END_TURN, StopReason.UNKNOWN)


def judge_ending(
    word: str | None,
    content: Sequence[Part],
    open_calls: Sequence[ToolCallPart],
    usage: Usage,
    request: ModelRequest,
) -> StopReason:
    """The stop reason. Raises `ContextLengthExceeded` where a larger allowance cannot help.

    Args:
        word: The server's own reason.
        content: The reply.
        open_calls: Those of its calls whose arguments are blank or no JSON object.
        usage: What it reports.
        request: What it answers.
    """
    stop, lowered = stop_reason(word), (word or "").lower()
    has_calls = any(part.type == "tool_call" for part in content)
    has_text = any(part.type == "text" and part.text.strip() for part in content)
    if re.search(_WINDOW_IS_FULL, lowered) and (has_calls or not has_text):
        raise ContextLengthExceeded(f"The context has no room for the reply ({word}).")
    if stop is StopReason.STOP_SEQUENCE or is_normal(word):
        # llama-server and vLLM report a call that they cut as finished.
        if open_calls and request.max_tokens and usage.output_tokens >= request.max_tokens:
            return StopReason.MAX_TOKENS
        unsure = [call for call in open_calls if not _needs_nothing_more(call, request)]
        if unsure and stop is not StopReason.END_TURN:
            return StopReason.ERROR
        if re.fullmatch(_CALLED, lowered) and not (has_calls or has_text):
            return StopReason.ERROR  # the server's parser lost the call
    return stop


def is_open(call: ToolCallPart, given: object) -> bool:
    """Whether the arguments that were `given` leave it unsaid that the call is over."""
    blank = given is None or (isinstance(given, str) and not given.strip())
    return blank or call.unparsed is not None


def _needs_nothing_more(call: ToolCallPart, request: ModelRequest) -> bool:
    """Whether the call is of a tool without parameters, and its name is the start of no other."""
    meant = [tool for tool in request.tools if tool.name.startswith(call.tool_name)]
    if call.unparsed is not None or [tool.name for tool in meant] != [call.tool_name]:
        return False
    parameters = meant[0].parameters
    return not (parameters.get("properties") or parameters.get("additionalProperties"))
