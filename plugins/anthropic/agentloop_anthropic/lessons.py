"""What a server's refusals teach about the choices that we made for a request.

The API gives these refusals no codes, so they are known by their wording.
"""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

from agentloop.errors import BadRequestError, ContextLengthExceeded, ProviderError
from agentloop.transcript import Origin
from agentloop_anthropic.hosted import Container

MAX_REMEMBERED = 4096
MIN_STATED_LIMIT = 512
# For a server that refuses `max_tokens` without saying what it would take.
MODEST_MAX_TOKENS = 4096

_GRAMMAR = (
    r"grammar|too complex|structured.outputs?"
    r"|too many (optional parameters|parameters with union|strict)"
)


class Feature(Enum):
    """What a request can do without, and the refusals that blame it. The first goes first."""

    TOOL_SEARCH = r"tool_search|defer_loading|tool.reference"
    BINDING = r"thinking-binding|block_binding|invalid beta flag"
    THINKING = r"adaptive|thinking\.(type|display)|(^|: )thinking: "
    EFFORT = r"\beffort\b|output_config: "
    TEMPERATURE = r"temperature.{0,40}(deprecated|not (supported|permitted)|unsupported)"
    REQUEST_MARKER = r"(?<![\w.])cache_control"
    CACHING = r"cache_control|prompt caching"
    STRICT_TOOLS = rf"\bstrict\b|{_GRAMMAR}|tools\.\d+\.custom: "
    SCHEMA_MODE = rf"output_config(\.format|: )|output.format|{_GRAMMAR}"
    RICH_SCHEMAS = r"input_schema|json.?schema|function_declarations|function\.parameters|grammar"


# A turn's own wire form can be refused: after an edit, through a gateway that spreads requests
# over accounts or clouds, or by a server that does not take back all that it writes.
_REPLAY = (
    r"invalid .?(signature|data).? in|thinking\.signature|bound to a different conversation",
    r"thinking.{0,60}cannot be modified",
    r"encrypted_(content|index)|citation index|document index",
    r"without a corresponding .\w+_tool_result",
    r"container_id is required",
    r"messages\.\d+.{0,120}\bmcp_tool_(use|result|listing)",  # its server is no longer offered
    r"messages\.\d+\.content\.\d+\.(text|thinking|\w*tool_use)\.(?!cache_control)\S+ extra inputs",
    r"(input tag|unknown variant|unsupported content type:?) .?(\w*thinking|server_tool_use)",
)
_MAX_TOKENS = r"max(imum)?[ _]((completion|output|new)[ _])?tokens|maxOutputTokens"
_TOO_LARGE = r"too (large|big|high)|exceed|range|illegal|less than"
# Where the prompt and `max_tokens` must fit in the context window together.
_WINDOWS = (
    r"exceed context limit: (?P<prompt>\d+) \+ \d+ > (?P<window>\d+)",
    r"maximum context length (is|of) (?P<window>\d+) tokens.{0,160}?\b(?P<prompt>\d+)"
    r" (input tokens|in the messages|of text input|tokens from the input)",
    r"greater than max_model_len\D{0,30}(?P<window>\d+)",
)


@dataclass
class Lessons:
    """What one client has learned. Each `learn_` method says whether the refusal was news.

    Attributes:
        refused_turns: The checksums of turns that are rebuilt instead of replayed. These and the
            containers concern single conversations, so only the latest are kept.
    """

    refused: set[Feature] = field(default_factory=set)
    refused_efforts: set[str | None] = field(default_factory=set)
    max_tokens: int = sys.maxsize
    refused_turns: tuple[int | None, ...] = ()
    lost_containers: tuple[str, ...] = ()
    _suspect_containers: tuple[str, ...] = ()

    def learn_feature(self, error: ProviderError, sent: set[Feature], effort: str | None) -> bool:
        """Give up the first of the features `sent` that the refusal blames."""
        for feature in Feature:
            if feature in sent - self.refused and re.search(feature.value, str(error), re.I):
                if feature is not Feature.EFFORT:
                    self.refused.add(feature)
                    return True
                if effort not in self.refused_efforts:  # the model may have the other efforts
                    self.refused_efforts.add(effort)
                    return True
        return False

    def learn_max_tokens(self, error: ProviderError, sent: int) -> bool:
        """Lower `max_tokens` to what the server takes."""
        limit = _output_limit(error, sent)
        if limit is None or limit >= sent:
            return False
        self.max_tokens = limit
        return True

    def learn_turns(self, error: ProviderError, origins: Iterable[Origin]) -> bool:
        """Replay none of these turns. One is refused, and later ones may be bound to it."""
        if not re.search("|".join(_REPLAY), str(error), re.I):
            return False
        new = {origin.checksum for origin in origins}.difference(self.refused_turns)
        self.refused_turns = (*self.refused_turns[-MAX_REMEMBERED:], *new)
        return bool(new)

    def learn_container(self, error: ProviderError, container: Container) -> bool:
        """Stop naming a sandbox that the server no longer has."""
        lost = isinstance(error, BadRequestError) and "container" in str(error).lower()
        if error.status_code == 500 and container.is_asleep():
            # One that cannot be restored gives a bare 500. So does a passing fault, but not twice.
            lost = container.id in self._suspect_containers
            self._suspect_containers = (*self._suspect_containers[-MAX_REMEMBERED:], container.id)
        if lost:
            self.lost_containers = (*self.lost_containers[-MAX_REMEMBERED:], container.id)
        return lost


def _output_limit(error: ProviderError, sent: int) -> int | None:
    """The `max_tokens` that a server would take, if it has refused the number `sent`."""
    words = re.sub(r"(?<=\d),(?=\d{3}\b)", "", str(error))
    for wording in _WINDOWS:
        if match := re.search(wording, words, re.I):
            # The limit is kept for later prompts, so it is a share and not just what is left now.
            window, prompt = int(match["window"]), int(match.groupdict().get("prompt", 0))
            return next((n for n in (window // 2, window // 4) if 0 < n <= window - prompt), None)
    if isinstance(error, ContextLengthExceeded) or not re.search(_MAX_TOKENS, words, re.I):
        return None
    stated = [int(digits) for digits in re.findall(r"(?<![\w-])\d{3,7}(?![\w-])", words)]
    if lower := [number for number in stated if MIN_STATED_LIMIT <= number < sent]:
        return max(lower)
    return MODEST_MAX_TOKENS if re.search(_TOO_LARGE, words, re.I) else None
