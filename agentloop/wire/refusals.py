"""What a codec remembers of the requests that its server has refused, for `Codec.learn`.

APIs give these refusals no codes of their own, so they are known by their wording.
"""

import re
import sys
from collections.abc import Collection, Iterable
from enum import Enum

from agentloop.errors import ContextLengthExceeded, ProviderError
from agentloop.transcript import Origin

_MAX_REFUSED_TURNS = 4096
# A smaller number in a message is more likely to be an HTTP status than a limit.
_MIN_STATED_LIMIT = 512

_MAX_TOKENS = r"max(imum)?[ _]?((completion|output|new)[ _]?)?tokens|max_gen_len"
_NUMBER = r"(?<![\w-])(\d{3,7})(?![\w-])( \(exclusive\))?"
# Where the prompt and `max_tokens` must fit in the context window together.
_WINDOWS = (
    r"exceed context limit: (?P<prompt>\d+) \+ \d+ > (?P<window>\d+)",
    r"maximum context length (is|of) (?P<window>\d+) tokens.{0,160}?\b(?P<prompt>\d+)"
    r" (input tokens|in the messages|of text input|tokens from the input)",
    r"greater than max_model_len\D{0,30}(?P<window>\d+)",
)


class Refusals:
    """What one server has refused. Each `learn_` method says whether the refusal was news.

    Args:
        effort: The feature that stands for `reasoning_effort`. It belongs to an enum of all that
            a request can do without. Each value is a regular expression for the refusals that
            blame that feature, and the first to match is given up.
        replay: A regular expression for the refusals that blame a replayed turn.

    Attributes:
        features: Those to do without.
        efforts: The efforts that were refused. The model may still have the others.
        max_tokens: The most that the server takes.
    """

    def __init__(self, *, effort: Enum, replay: str) -> None:
        self.features: set[Enum] = set()
        self.efforts: set[str | None] = set()
        self.max_tokens = sys.maxsize
        self._effort, self._replay = effort, replay
        self._turns: tuple[int | None, ...] = ()

    def can_replay(self, origin: Origin) -> bool:
        """Whether the server has yet to refuse this turn."""
        return origin.checksum not in self._turns

    def learn_feature(
        self, error: ProviderError, sent: Collection[Enum], effort: str | None
    ) -> bool:
        """Give up the first of the features `sent` that the refusal blames."""
        for feature in type(self._effort):
            if feature not in sent or not re.search(feature.value, str(error), re.I):
                continue
            if feature is self._effort and effort not in self.efforts:
                self.efforts.add(effort)
                return True
            if feature is not self._effort and feature not in self.features:
                self.features.add(feature)
                return True
        return False

    def learn_max_tokens(
        self, error: ProviderError, sent: int | None, guesses: Collection[int]
    ) -> bool:
        """Lower `max_tokens` to the limit that is stated, or else to the next of the `guesses`."""
        if not sent:
            return False
        lower = [limit for limit in _output_limits(error, sent, guesses) if limit < sent]
        if lower:
            self.max_tokens = max(lower)
        return bool(lower)

    def learn_turns(self, error: ProviderError, origins: Iterable[Origin]) -> bool:
        """Replay none of these turns. One is refused, and later ones may be bound to it."""
        if not re.search(self._replay, str(error), re.I):
            return False
        new = {origin.checksum for origin in origins}.difference(self._turns)
        # They concern single conversations, so only the latest are kept.
        self._turns = (*self._turns[-_MAX_REFUSED_TURNS:], *new)
        return bool(new)


def _output_limits(error: ProviderError, sent: int, guesses: Collection[int]) -> Collection[int]:
    """The values of `max_tokens` that a server may take, if it has refused the number `sent`."""
    words = re.sub(r"(?<=\d),(?=\d{3}\b)", "", str(error))
    for wording in _WINDOWS:
        if match := re.search(wording, words, re.I):
            # The limit is kept for later prompts, so it is a share and not just what is left now.
            window, prompt = int(match["window"]), int(match.groupdict().get("prompt", 0))
            return [share for share in (window // 2, window // 4) if 0 < share <= window - prompt]
    if isinstance(error, ContextLengthExceeded) or not re.search(_MAX_TOKENS, words, re.I):
        return ()
    stated = [int(digits) - bool(exclusive) for digits, exclusive in re.findall(_NUMBER, words)]
    return [number for number in stated if _MIN_STATED_LIMIT <= number < sent] or guesses
