"""A `WireClient` for servers that refuse a `max_tokens` which they have no room for.

Such a request is sent again without the limit. The server's own is then the lower one, so the
caller's still holds, and a prompt that is too long by itself fails the second time.
"""

import math
import re
from dataclasses import dataclass

from agentloop.client import Call, Steps
from agentloop.errors import BadRequestError, ProviderError
from agentloop.provider import ModelRequest
from agentloop.retry import Retry, attempts
from agentloop.wire import WireClient

_NO_ROOM = (
    r"max_\w*tokens.{0,60}(too large|cannot be greater|must be less|is \[1, )"
    r"|maximum context length.*[1-9]\d* (output tokens|in the (completion|output)|tokens for the)"
)
_WINDOW = r"(?:maximum context length (?:is|of) |max_model_len=(?:\w+=)?)(\d+)"


@dataclass
class _Refusal:
    """The allowance that a run was last refused, and how many messages it had then."""

    allowance: float = math.inf
    messages: int = 0


class MaxTokensFallback(WireClient):
    """Leaves out `max_tokens` once the server has said that it is more than can be given."""

    _window: float = math.inf

    def exchange(self, request: ModelRequest, call: Call) -> Steps:
        """Make one attempt, and a second one, which is logged, if only the limit was refused."""
        allowance, messages = request.max_tokens or 0, len(request.messages)
        refusal, send = call.state(self, _Refusal), super().exchange
        # A conversation that has only grown since a refusal has even less room now.
        may_fit = allowance < refusal.allowance or messages < refusal.messages
        limited = allowance < self._window and may_fit

        def attempt() -> Steps:
            sent = request if limited else request.model_copy(update={"max_tokens": None})
            return send(sent, call)

        def without_limit(error: ProviderError) -> Retry | None:
            nonlocal limited
            if not isinstance(error, BadRequestError):
                return None
            refusal.allowance = math.inf
            no_room = error.phase == "status" and re.search(_NO_ROOM, str(error))
            if not (no_room and limited and allowance):
                return None
            limited, refusal.allowance, refusal.messages = False, allowance, messages
            if window := re.search(_WINDOW, str(error)):
                self._window = int(window[1])
            return Retry(attempt, 0.0)

        return attempts(attempt(), without_limit, call)
