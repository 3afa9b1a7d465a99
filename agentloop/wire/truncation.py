"""Finds out from a reply's usage that the server cut the prompt without saying so.

We have no tokenizer, so this compares the server's count with one that none would go below.
"""

import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from agentloop.errors import ContextLengthExceeded
from agentloop.provider import ModelRequest
from agentloop.record import Json
from agentloop.transcript import MediaPart, Message

MIN_WINDOW = 256
MIN_USUAL_WINDOW = 4096

_CJK = "\u3040-\u9fff"
# Tokenizers split at least this finely: between words, numbers and ASCII punctuation.
_PIECE = rf"[{_CJK}]{{1,4}}|\d{{1,3}}|[^\s\d!-/:-@\[-`{{-~{_CJK}]+"


def is_self_hosted(url: str) -> bool:
    """Whether an address looks like that of a server which its user runs: no service uses these.

    Only such servers are known to cut a prompt. A hosted service that reports few tokens has
    counted in its own way, and its reply must not be discarded.
    """
    parts = urlsplit(url)
    return parts.scheme == "http" or parts.port not in (None, 443)


def check_prompt(
    request: ModelRequest, counted: int, *, drops_messages: bool = False
) -> Json | None:
    """Raise `ContextLengthExceeded` if `counted` tokens cannot be all of the prompt.

    Args:
        request: What was sent.
        counted: The input tokens that the reply reports.
        drops_messages: The server is known to cut prompts, by whole messages too: look harder.

    Returns:
        The state to keep with the reply, by which the next prompt's growth is checked.
    """
    if counted < MIN_WINDOW and not (drops_messages and counted):
        return None
    texts = [request.system or "", *_texts(request.messages)]
    size = _size(texts)
    # The first test spares an ordinary prompt the count of its pieces.
    cut = size > 5 * counted and _fewest_tokens(texts) > counted
    if drops_messages and not cut:
        fills_window = counted >= MIN_USUAL_WINDOW and counted.bit_count() == 1
        cut = (fills_window and size > 4 * counted) or _expected(request, size) > counted
    if cut:
        raise ContextLengthExceeded(
            f"The server read only {counted} tokens of a longer prompt, and answered without the "
            "rest. Give the model a larger context in the server's settings."
        )
    return {"prompt_tokens": counted, "prompt_bytes": size} if drops_messages else None


def _expected(request: ModelRequest, size: int) -> float:
    """The last prompt's tokens and those added since, which shows one dropped message."""
    messages = request.messages
    place = next((n for n in reversed(range(len(messages))) if messages[n].role != "user"), 0)
    origin, added = messages[place].origin if messages else None, _texts(messages[place:])
    if origin is None or origin.state.get("prompt_bytes") != size - _size(added):
        return 0  # the history is another's, or has been edited
    # Templates may leave out the tools, earlier reasoning and media after the first turn.
    passing = [tool.model_dump_json() for tool in request.tools]
    for part in (part for message in messages[:place] for part in message.content):
        if part.type == "thinking":
            passing.append(part.text)
        elif isinstance(part, MediaPart) or (part.type == "tool_result" and part.media):
            return 0
    counted: int = origin.state["prompt_tokens"]
    return counted + _fewest_tokens(added) - _size(passing) / 3 - 32


def _texts(messages: Sequence[Message]) -> list[str]:
    return [
        part.text if part.type == "text" else part.content
        for message in messages
        for part in message.content
        if part.type == "text" or part.type == "tool_result"
    ]


def _size(texts: list[str]) -> int:
    return sum(len(text) if text.isascii() else len(text.encode()) for text in texts)


def _fewest_tokens(texts: list[str]) -> float:
    return 0.8 * sum(re.subn(_PIECE, "", text)[1] for text in texts)
