"""What Gemini's refusals teach about the choices that we made for a request.

They are all INVALID_ARGUMENT, so they are known by their wording.
"""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

from agentloop.transcript import Origin

MAX_REMEMBERED = 4096
MIN_STATED_LIMIT = 512
# For a model that refuses `max_tokens` without saying what it would take.
MODEST_MAX_TOKENS = 8192

_NO_THINKING = r"thinking.?config(?!.include)|thinking is not|not support thinking"
_TOO_COMPLEX = r"too many states|too much branching|constraint|ref loops|nesting depth"


class Feature(Enum):
    """What a request can do without, and the refusals that blame it. The first goes first."""

    CALL_IDS = r"unknown name .{1,2}id.{1,2} at"
    SERVER_CALLS = r"unknown name .{1,2}include_?server|server_?side\w* .{0,20}not|circulation"
    MEDIA_IN_RESULTS = r"multimodal function response|function_?response\.parts"
    SYSTEM = r"(developer|system) instructions? (is|are) not (enabled|supported)"
    MODALITIES = r"response.?modalities|multi-?modal output"
    EFFORT = rf"thinking.?(level|budget)|budget \d+ is invalid|{_NO_THINKING}"
    THOUGHTS = rf"include.?thoughts|{_NO_THINKING}"
    TEMPERATURE = r"temperature.{0,40}(deprecated|not supported|unsupported)"
    STRICT_TOOLS = rf"\bvalidated\b|{_TOO_COMPLEX}"
    SCHEMA_MODE = rf"response.?(mime.?type|(json.?)?schema)|json mode|controlled gen|{_TOO_COMPLEX}"
    RICH_SCHEMAS = rf"function.?declaration|parameters.?json|schema|{_TOO_COMPLEX}"


_REPLAY = r"thought.?signature|continuation.?token|tool.?(call|response)\b"


@dataclass
class Lessons:
    """What one client has learned. Each `learn_` method says whether the refusal was news.

    Attributes:
        refused_turns: The checksums of turns that are rebuilt instead of replayed. They concern
            single conversations, so only the latest are kept.
    """

    refused: set[Feature] = field(default_factory=set)
    refused_efforts: set[str | None] = field(default_factory=set)
    max_tokens: int = sys.maxsize
    refused_turns: tuple[int | None, ...] = ()

    def learn_feature(self, words: str, sent: set[Feature], effort: str | None) -> bool:
        """Give up the first of the features `sent` that the refusal blames."""
        for feature in Feature:
            if feature in sent - self.refused and re.search(feature.value, words, re.I):
                if feature is Feature.EFFORT:
                    self.refused_efforts.add(effort)  # the model may have the other efforts
                else:
                    self.refused.add(feature)
                return True
        return False

    def learn_max_tokens(self, words: str, sent: int | None) -> bool:
        """Lower `max_tokens` to what the model takes."""
        if not (sent and re.search(r"max_?output_?tokens", words, re.I)):
            return False
        stated = re.findall(r"\b(\d{3,7})\b( \(exclusive\))?", words)
        limits = [int(digits) - bool(exclusive) for digits, exclusive in stated]
        limit = max((n for n in limits if MIN_STATED_LIMIT <= n < sent), default=MODEST_MAX_TOKENS)
        self.max_tokens = min(limit, self.max_tokens)
        return limit < sent

    def learn_turns(self, words: str, origins: Iterable[Origin]) -> bool:
        """Replay none of these turns, since the refusal does not say which is at fault."""
        if not re.search(_REPLAY, words, re.I):
            return False
        new = {origin.checksum for origin in origins}.difference(self.refused_turns)
        self.refused_turns = (*self.refused_turns[-MAX_REMEMBERED:], *new)
        return bool(new)
