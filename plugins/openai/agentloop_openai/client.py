"""A `WireClient` for servers that refuse a `max_tokens` which this conversation has no room for.

Such a request is sent again without the limit. The server's own is then the lower one, so the
caller's still holds, and a prompt that is too long by itself fails the second time. A limit that
no conversation could have is for the codec to learn.
"""

import math
import re
from dataclasses import dataclass

from agentloop.client import Call, Steps
from agentloop.errors import BadRequestError, InsufficientCredits, ProviderError
from agentloop.provider import ModelRequest
from agentloop.retry import Retry, attempts
from agentloop.wire import WireClient
from agentloop_openai.refusals import MAX_TOKENS_FIELDS

_NO_ROOM = (
    r"max_\w*tokens.{0,60}(too large|greater|larger|exceed)|max_new_tokens|\(TPM\): Limit"
    r"|maximum context length.*[1-9]\d* (output tokens|in the (completion|output)|tokens for the)"
)
# OpenRouter wants credit for the whole allowance before it starts.
_AFFORDABLE = r"can only afford (\d{3,})"


@dataclass
class _Refusal:
    """The allowance that a run was last refused, and how many messages it had then."""

    allowance: float = math.inf
    messages: int = 0


class MaxTokensFallback(WireClient):
    """Lowers or leaves out `max_tokens` once the server has said that it cannot be given."""

    def exchange(self, request: ModelRequest, call: Call) -> Steps:
        """Make one attempt, and a second one, which is logged, if only the limit was refused."""
        allowance, messages = request.max_tokens or 0, len(request.messages)
        refusal, send = call.state(self, _Refusal), super().exchange
        # A conversation that has only grown since a refusal has even less room now.
        may_fit = allowance < refusal.allowance or messages < refusal.messages
        limit = request.max_tokens if may_fit else None

        def attempt() -> Steps:
            unchanged = limit == request.max_tokens
            return send(
                request if unchanged else request.model_copy(update={"max_tokens": limit}), call
            )

        def with_less(error: ProviderError) -> Retry | None:
            nonlocal limit
            affordable = re.search(_AFFORDABLE, str(error))
            if isinstance(error, InsufficientCredits) and affordable and limit == allowance:
                limit = int(affordable[1])
                return Retry(attempt, 0.0) if limit < allowance else None
            if not isinstance(error, BadRequestError):
                return None
            refusal.allowance = math.inf
            if not (limit and self._sends_limit(request) and re.search(_NO_ROOM, str(error))):
                return None
            limit, refusal.allowance, refusal.messages = None, allowance, messages
            return Retry(attempt, 0.0)

        return attempts(attempt(), with_less, call)

    def _sends_limit(self, request: ModelRequest) -> bool:
        settings = self.codec.encode_settings(self.codec.adapt(request), stream=False)
        return any(name in settings for name in MAX_TOKENS_FIELDS)
