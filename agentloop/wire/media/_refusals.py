"""Finds out which media a server refuses, by trying a refused request again with less.

Servers word such refusals in every way, and some do not mention the media at all. So a wording
only says what to try first, and nothing is remembered unless the next attempt is answered.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from agentloop.errors import BadRequestError, ContextLengthExceeded, ProviderError
from agentloop.transcript import Message
from agentloop.wire.media._filter import Attachment, MediaFilter
from agentloop.wire.media._rules import MediaRules

MAX_REFUSED_FILES = 4096

_IMAGES = r"image|vision|visual|multi-?modal"
_DOCUMENTS = r"pdf|document|\bfiles?\b"
_KINDS = {"image": _IMAGES, "document": _DOCUMENTS, "audio": "audio", "video": "video"}
# These blame the model. "Unsupported image" blames one file, and must not rule out all others.
_TAKES_NONE = (
    r"(does not|doesn't) support ({0})s?(_url)?( inputs?| content|[.,'\"]|$)"
    r"|no endpoints found that support ({0})|not an? ({0}) model"
    r"|({0})s?(_url)? (inputs? )?(is|are) (not|only) supported (for|by|with) \w+ models?"
    r"|unknown variant .({0})(_url)?., expected .text.( at |$)"
)
_MAX_FILES = (
    r"(?:at most|up to|maximum of|more than|limit of|limited to) (\d+) (?:image|media|document)"
    r"|too (?:many|much) (?:image|media|document).{0,80}?(?:>|max\w*\D{0,30}) ?(\d+)"
)
_TOO_MANY = r"too (many|much) (image|media|document)|many-image|number of (input )?images"
_MAX_SIDE = r"dimensions? exceeds? max\w* allowed size: (\d+)"
_MAX_IMAGE_BYTES = r"image exceeds.{0,60}> (\d+) bytes"


class LearnedLimits(NamedTuple):
    """Limits that are tighter than those declared, and the keys of single refused files."""

    fields: tuple[tuple[str, float | tuple[()]], ...] = ()
    refused: tuple[int, ...] = ()

    def limited(self, name: str, value: float | tuple[()]) -> "LearnedLimits":
        """With one more field of `MediaRules` changed."""
        return self._replace(fields=tuple({**dict(self.fields), name: value}.items()))

    def without(self, files: list[Attachment]) -> "LearnedLimits":
        """With these files refused too."""
        keys = (*self.refused, *(attachment.file.key for attachment in files))
        return self._replace(refused=keys[-MAX_REFUSED_FILES:])


class CurrentFilter:
    """A run's filter, which is replaced when the rules or the learned limits change."""

    def __init__(self) -> None:
        self._basis: tuple[MediaRules, LearnedLimits] = MediaRules(), LearnedLimits()
        self.filter = _filter(*self._basis)

    def apply(
        self, messages: tuple[Message, ...], declared: MediaRules, limits: LearnedLimits
    ) -> tuple[Message, ...]:
        """The messages to send."""
        if (declared, limits) != self._basis:
            self._basis, self.filter = (declared, limits), _filter(declared, limits)
        return self.filter.apply(messages)


def _filter(declared: MediaRules, limits: LearnedLimits) -> MediaFilter:
    rules = declared._replace(**dict(limits.fields))  # type: ignore[arg-type]
    return MediaFilter(declared, rules, limits.refused)


class MediaSearch:
    """The search for acceptable media in one call. `limits` is what the next attempt assumes."""

    def __init__(self, known: LearnedLimits) -> None:
        self.limits = self.known = known
        self._guesses: Iterator[LearnedLimits] | None = None

    def advance(
        self,
        error: ProviderError,
        messages: tuple[Message, ...],
        declared: MediaRules,
        refused: MediaFilter,
    ) -> bool:
        """Choose what to try next, after the request that `refused` made. False means give up."""
        words = str(error).lower()
        if not _may_concern_media(error, words):
            return False
        from_tools = [attachment for attachment in refused.sent if attachment.from_tool]
        for stated in _stated_limits(error, words, self.limits, refused) if from_tools else ():
            tighter = _filter(declared, stated)
            tighter.apply(messages)
            if len(tighter.sent) < len(refused.sent):
                self.limits = stated
                return True
        self._guesses = self._guesses or _guesses(words, self.limits, from_tools)
        guess = next(self._guesses, None)
        self.limits = guess or self.limits
        return guess is not None


def _may_concern_media(error: ProviderError, words: str) -> bool:
    if isinstance(error, ContextLengthExceeded):
        return error.status_code == 413 or bool(re.search(f"{_TOO_MANY}|pdf", words))
    if isinstance(error, BadRequestError):
        return True
    # Routers answer 404 when no model takes images, and some servers answer 500.
    return error.status_code in (404, 500) and bool(re.search(f"{_IMAGES}|pdf|file input", words))


def _stated_limits(
    error: ProviderError, words: str, known: LearnedLimits, refused: MediaFilter
) -> Iterator[LearnedLimits]:
    for name, kind in (
        ("image_types", _IMAGES),
        ("document_types", "pdf|document|file"),
        ("audio_types", "audio"),
        ("video_types", "video"),
    ):
        if re.search(_TAKES_NONE.format(kind), words):
            yield known.limited(name, ())
    for name, wording in (
        ("max_files", _MAX_FILES),
        ("max_side_pixels", _MAX_SIDE),
        ("max_image_bytes", _MAX_IMAGE_BYTES),
    ):
        if match := re.search(wording, words):
            yield known.limited(name, int(match[match.lastindex or 1]))
    if re.search(_TOO_MANY, words):
        yield known.limited("max_files", len(refused.sent) - 1)
    if error.status_code == 413:
        yield known.limited("max_request_bytes", refused.request_bytes() * 0.75)


def _guesses(words: str, known: LearnedLimits, files: list[Attachment]) -> Iterator[LearnedLimits]:
    """Without the newest of the files that the words point to, then the older ones, then all."""
    kinds = {kind for kind, wording in _KINDS.items() if re.search(wording, words)}
    named = [attachment for attachment in files if attachment.file.part.type in kinds] or files
    newest = [attachment for attachment in named if attachment.message == named[-1].message]
    older = named[: len(named) - len(newest)]
    tried: list[list[Attachment]] = [[]]
    for suspects in (newest, older, named, files):
        if suspects not in tried:
            tried.append(suspects)
            yield known.without(suspects)
