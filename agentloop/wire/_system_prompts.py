"""Tells a system prompt that is used again from one that is used once."""

import time
from threading import Lock
from typing import NamedTuple
from weakref import ref

from agentloop.provider import ModelRequest
from agentloop.transcript import Message

MAX_SYSTEM_PROMPTS = 1024


class _Use(NamedTuple):
    prompt: ref[Message]
    at: float
    is_repeat: bool


class SystemPrompts:
    """The system prompts that one client has sent lately, as hashes.

    Where writing the cache costs extra, a codec marks a lone prompt's only once it is repeated.
    """

    def __init__(self) -> None:
        self._last_uses: dict[int, _Use] = {}
        self._lock = Lock()

    def is_repeated(self, request: ModelRequest, lifetime_seconds: float) -> bool:
        """Note a use, and say whether another came so recently that its entry would still live.

        A request that is encoded again, as for a retry, is not another use.
        """
        if not (request.system and request.messages):
            return False
        key, prompt, now = hash(request.system), request.messages[-1], time.monotonic()
        with self._lock:
            last = self._last_uses.pop(key, None)
            if last and last.prompt() is prompt:
                is_repeat = last.is_repeat
            else:
                is_repeat = bool(last and now - last.at < lifetime_seconds)
            self._last_uses[key] = _Use(ref(prompt), now, is_repeat)
            if len(self._last_uses) > MAX_SYSTEM_PROMPTS:
                del self._last_uses[next(iter(self._last_uses))]
        return is_repeat
