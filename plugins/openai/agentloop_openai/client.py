"""A `WireClient` for servers that refuse a `max_tokens` which they have no room for.

Such a request is sent again without the limit. The server's own is then the lower one, so the
caller's still holds, and a prompt that is too long by itself fails the second time.
"""

import math
import re
from contextlib import aclosing

from agentloop.client import Call, Steps
from agentloop.errors import BadRequestError
from agentloop.events import AttemptStarted, RetryScheduled
from agentloop.provider import AttemptRecord, ModelRequest
from agentloop.wire import WireClient

_NO_ROOM = (
    r"max_\w*tokens.{0,60}(too large|cannot be greater|must be less|is \[1, )"
    r"|maximum context length.*[1-9]\d* (output tokens|in the (completion|output)|tokens for the)"
)
_WINDOW = r"(?:maximum context length (?:is|of) |max_model_len=(?:\w+=)?)(\d+)"


class FittingClient(WireClient):
    """Leaves out `max_tokens` once the server has said that it is more than can be given."""

    _window: float = math.inf

    async def exchange(self, request: ModelRequest, call: Call) -> Steps:
        """Make one attempt, and a second one, which is logged, if only the limit was refused."""
        allowance, turns, key = request.max_tokens or 0, len(request.messages), (self, "no room")
        refused, refused_at = call.memo.get(key, (math.inf, 0))
        # A conversation that has only grown since a refusal has even less room now.
        limited = allowance < self._window and (allowance < refused or turns < refused_at)
        while True:
            sent = request if limited else request.model_copy(update={"max_tokens": None})
            try:
                async with aclosing(super().exchange(sent, call)) as steps:
                    async for step in steps:
                        yield step
                return
            except BadRequestError as error:
                call.memo.pop(key, None)
                no_room = error.phase == "status" and re.search(_NO_ROOM, str(error))
                if not (no_room and sent.max_tokens):
                    raise
                retry = RetryScheduled(AttemptRecord.failure(1, error), error)
            limited, call.memo[key] = False, (allowance, turns)
            if window := re.search(_WINDOW, str(retry.error)):
                self._window = int(window[1])
            yield retry
            yield AttemptStarted()
