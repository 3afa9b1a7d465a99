"""The files that Converse takes, and their blocks."""

import mimetypes
import re
import unicodedata

from agentloop.transcript import MediaPart
from agentloop.wire import Json
from agentloop.wire.media import MediaRules
from agentloop_bedrock.models import Traits

MAX_NAME_CHARACTERS = 180

# For each kind of part, Converse's word for each media type.
_FORMATS = {
    "image": {"image/png": "png", "image/jpeg": "jpeg", "image/gif": "gif", "image/webp": "webp"},
    "document": {
        "application/pdf": "pdf",
        "application/json": "txt",
        "application/msword": "doc",
        "application/vnd.ms-excel": "xls",
        "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet": "xlsx",
        "application/vnd.openxmlformats-officedocument.wordprocessingml.document": "docx",
        "text/csv": "csv",
        "text/html": "html",
        "text/markdown": "md",
        "text/plain": "txt",
    },
    "video": {
        "video/mp4": "mp4",
        "video/3gpp": "three_gp",
        "video/mpeg": "mpeg",
        "video/quicktime": "mov",
        "video/webm": "webm",
        "video/x-flv": "flv",
        "video/x-matroska": "mkv",
        "video/x-ms-wmv": "wmv",
    },
    "audio": {
        "audio/mpeg": "mp3",
        "audio/aac": "aac",
        "audio/flac": "flac",
        "audio/mp4": "mp4",
        "audio/ogg": "ogg",
        "audio/opus": "opus",
        "audio/wav": "wav",
        "audio/webm": "webm",
    },
}


def rules_for(traits: Traits) -> MediaRules:
    """The API's limits. Its 3.75 MB for an image and 4.5 MB for a document are here as base64."""
    return MediaRules(
        image_types=tuple(_FORMATS["image"]) if traits.images else (),
        document_types=tuple(_FORMATS["document"]),
        audio_types=tuple(_FORMATS["audio"]) if traits.audio else (),
        video_types=tuple(_FORMATS["video"]) if traits.video else (),
        url_schemes=("s3://",),
        max_image_bytes=5 * 2**20,
        max_document_bytes=6 * 2**20,
        max_side_pixels=8000,
        max_files=20,
        max_request_bytes=20_000_000,
    )


def file_block(part: MediaPart) -> Json:
    """The block for a file that fits the rules."""
    formats = _FORMATS[part.type]
    media_type = part.media_type or mimetypes.guess_type(part.url or "")[0] or ""
    # An object in S3 may show no type. The first of each kind is the most usual.
    fields: Json = {"format": formats.get(media_type) or next(iter(formats.values()))}
    if part.type == "document":
        fields["name"] = document_name(part.name)
    source = {"s3Location": {"uri": part.url}} if part.url else {"bytes": part.data}
    return {part.type: {**fields, "source": source}}


def document_name(name: str | None) -> str:
    """A name of letters, digits, single spaces, hyphens and brackets, as the API demands."""
    plain = unicodedata.normalize("NFKD", name or "").encode("ascii", "ignore").decode()
    words = re.findall(r"[A-Za-z0-9()\[\]-]+", plain)
    return " ".join(words)[:MAX_NAME_CHARACTERS].strip() or "Document"
