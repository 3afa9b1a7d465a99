"""What refusals teach about the choices that we made for a request.

Every one of them is a `ValidationException`, so they are known by their wording.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

from agentloop.errors import ContextLengthExceeded, ProviderError
from agentloop.transcript import Origin

MAX_REFUSED_TURNS = 4096
MIN_STATED_LIMIT = 256
# For a model that refuses `maxTokens` without saying what it would take.
MODEST_MAX_TOKENS = (4096, 2048)

_GRAMMAR = r"grammar|too complex|structured.output|too many (optional|parameters with|strict)"


class Feature(Enum):
    """What a request can do without, and the refusals that blame it. The first goes first."""

    STREAMING = r"in streaming mode|(not|n't) support streaming"
    SYSTEM_PROMPT = r"(not|n't) support system"
    CACHE_TTL = r"\bttl\b"
    CACHING = r"cache.?(point|control)|prompt caching"
    RESULT_STATUS = r"\bstatus field|toolResult\.status"
    FILES_IN_RESULTS = r"(not|n't) support.{0,60}tool.?result|tool.?result.{0,60}not supported"
    CONTENT_BESIDE_RESULTS = r"tool result blocks cannot be provided in the same turn"
    TEXT_BESIDE_CALLS = r"tool use blocks cannot be provided in the same turn"
    REASONING_IN_HISTORY = r"reasoning.?content"
    TEMPERATURE = r"\btemperature\b"
    EFFORT = r"effort|reasoning.?config|\[reasoning\]|'reasoning'|thinking|budget_tokens|adaptive"
    STRICT_TOOLS = rf"\bstrict\b|{_GRAMMAR}"
    SCHEMA_MODE = rf"output.?(config|format)|text.?format|response_format|{_GRAMMAR}"
    RICH_SCHEMAS = r"input.?schema|json.?schema|function\.parameters|grammar"


_REPLAY = (
    r"invalid .?(signature|data).? in|thinking\.signature|bound to a different conversation"
    r"|thinking.{0,60}cannot be modified|encrypted.content|server.?tool.?use|system.?tool"
    r"|ContentBlock object at messages"
)
_MAX_TOKENS = r"max(imum)?[ _]?((completion|output|new)[ _]?)?tokens|max_gen_len"
_WINDOWS = (
    r"exceed context limit: (?P<prompt>\d+) \+ \d+ > (?P<window>\d+)",
    r"maximum context length (is|of) (?P<window>\d+) tokens.{0,160}?\b(?P<prompt>\d+)"
    r" (input tokens|in the messages|tokens from the input)",
)


@dataclass
class Lessons:
    """What one client has learned. Each `learn_` method says whether the refusal was news.

    Attributes:
        refused_turns: The checksums of the latest turns that are rebuilt instead of replayed.
    """

    max_tokens: int
    refused: set[Feature] = field(default_factory=set)
    refused_efforts: set[str | None] = field(default_factory=set)
    refused_turns: tuple[int | None, ...] = ()

    def learn_feature(self, error: ProviderError, sent: set[Feature], effort: str | None) -> bool:
        """Give up the first of the features `sent` that the refusal blames."""
        for feature in Feature:
            if feature in sent - self.refused and re.search(feature.value, str(error), re.I):
                if feature is Feature.EFFORT:
                    self.refused_efforts.add(effort)  # the model may have the others
                else:
                    self.refused.add(feature)
                return True
        return False

    def learn_max_tokens(self, error: ProviderError, sent: int | None) -> bool:
        """Lower `maxTokens` to what the model takes."""
        limit = sent and _output_limit(error, sent)
        if not (sent and limit and limit < sent):
            return False
        self.max_tokens = limit
        return True

    def learn_turns(self, error: ProviderError, origins: Iterable[Origin]) -> bool:
        """Replay none of these turns. One is refused, and later ones may be bound to it."""
        if not re.search(_REPLAY, str(error), re.I):
            return False
        new = {origin.checksum for origin in origins}.difference(self.refused_turns)
        self.refused_turns = (*self.refused_turns[-MAX_REFUSED_TURNS:], *new)
        return bool(new)


def _output_limit(error: ProviderError, sent: int) -> int | None:
    words = re.sub(r"(?<=\d),(?=\d{3}\b)", "", str(error))
    for wording in _WINDOWS:
        if match := re.search(wording, words, re.I):
            # The limit is kept for later prompts, so it is a share and not just what is left now.
            window, prompt = int(match["window"]), int(match["prompt"])
            return next((n for n in (window // 2, window // 4) if 0 < n <= window - prompt), None)
    if isinstance(error, ContextLengthExceeded) or not re.search(_MAX_TOKENS, words, re.I):
        return None
    if re.search(r"budget_tokens|reasoning", words, re.I):
        return None
    stated = [int(digits) for digits in re.findall(r"(?<![\w-])\d{3,7}(?![\w-])", words)]
    lower = [number for number in stated if MIN_STATED_LIMIT <= number < sent]
    return max(lower or [number for number in MODEST_MAX_TOKENS if number < sent], default=None)
