"""What a piece of media really is, by its bytes."""

import base64
import io
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from agentloop.transcript import MediaPart, media_class

_USUAL_NAMES = {
    "image/jpg": "image/jpeg",
    "image/apng": "image/png",
    "audio/mp3": "audio/mpeg",
    "audio/wave": "audio/wav",
    "audio/x-aiff": "audio/aiff",
    "audio/x-flac": "audio/flac",
    "audio/x-m4a": "audio/mp4",
    "audio/x-wav": "audio/wav",
}
# These containers have one header, whether or not they hold pictures.
_SOUND_ONLY = {"video/mp4": "audio/mp4", "video/webm": "audio/webm"}


class MediaFile(NamedTuple):
    """An inspected part.

    Attributes:
        part: With its real class and type, and its data in standard base64.
        key: Identifies the content within this process.
        sides: The width and height in pixels, if they are known.
        damaged: Whether the data is empty, or no base64.
    """

    part: MediaPart
    key: int
    sides: tuple[int, ...] = ()
    damaged: bool = False

    @property
    def size(self) -> int:
        """The bytes that it adds to a request."""
        return len(self.part.data or "")


def inspect(part: MediaPart) -> MediaFile:
    """Read a part's header. Bytes of no known format keep the type that was declared."""
    source = part.data or part.url or part.file_id or ""
    if part.file_id or (part.url and not source.startswith("data:")):
        return MediaFile(part, hash(source))
    try:
        declared, data, content = _unpacked(source, part.media_type or "")
    except ValueError:
        return MediaFile(part, hash(source), damaged=True)
    media_type, sides = _sniffed(content)
    media_type = media_type or declared.partition(";")[0].strip().lower() or "text/plain"
    media_type = _USUAL_NAMES.get(media_type, media_type)
    if part.type == "audio":
        media_type = _SOUND_ONLY.get(media_type, media_type)
    real = media_class(media_type)(media_type=media_type, data=data, name=part.name)
    return MediaFile(real, hash(source), sides, damaged=not content)


def _unpacked(source: str, declared: str) -> tuple[str, str, bytes]:
    """The declared type, the standard base64 and the bytes, of base64 or a data URL."""
    if source.startswith("data:"):
        declared, _, source = source.removeprefix("data:").partition(",")
        if not declared.endswith(";base64"):
            source = base64.b64encode(unquote_to_bytes(source)).decode()
    try:
        return declared, source, base64.b64decode(source, validate=True)
    except ValueError:
        # Tools also write base64 in lines, without padding, or in the alphabet for URLs.
        source = "".join(source.split()).rstrip("=").replace("-", "+").replace("_", "/")
        source += "=" * (-len(source) % 4)
        return declared, source, base64.b64decode(source, validate=True)


def _sniffed(content: bytes) -> tuple[str | None, tuple[int, ...]]:
    # Imported here, because most programs send no media and these take 30 ms to load.
    import filetype  # type: ignore[import-untyped]
    import imagesize  # type: ignore[import-untyped]

    media_type: str | None = filetype.guess_mime(content)
    if media_type and media_type.startswith("image/"):
        sides = imagesize.get(io.BytesIO(content))
        return media_type, sides if min(sides) > 0 else ()
    return media_type, ()
