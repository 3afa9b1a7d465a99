"""A target's limits on media, as data."""

import math
from collections.abc import Collection
from typing import NamedTuple

from agentloop.wire.media._file import MediaFile

COMMON_IMAGES = ("image/jpeg", "image/png", "image/gif", "image/webp")
PDF = ("application/pdf",)


class MediaRules(NamedTuple):
    """What one target takes. By default that is any image or document, and no audio or video.

    Bytes are counted as base64. When a request would hold too many files or bytes, the oldest
    that tools gave are left out until half of the limit is free. So the cached prefix changes
    rarely, and not with each turn.

    Attributes:
        image_types: Such as `COMMON_IMAGES`. Empty means no images, and None means any.
        document_types: Likewise, such as `PDF`.
        image_urls: Whether it fetches an image that is given as a URL.
        document_urls: Likewise.
        max_files: Of all kinds together, in one request.
        many_images: A count and a side in pixels. In a request with more files than that, no
            image may have a longer side.
        audio_types: As `image_types`. Audio and video may be URLs if documents may.
        video_types: Likewise.
        url_schemes: How the URLs that it fetches begin.
        from_assistant: Whether an assistant's message may hold media. If not, what another model
            generated becomes a note.
        uploads_to: The provider whose uploaded files it takes by `file_id`, if any.
        upload_kinds: The types of part that those may be.
    """

    image_types: Collection[str] | None = None
    document_types: Collection[str] | None = None
    image_urls: bool = True
    document_urls: bool = True
    max_image_bytes: float = math.inf
    max_document_bytes: float = math.inf
    max_side_pixels: float = math.inf
    max_files: float = math.inf
    many_images: tuple[float, float] = (math.inf, math.inf)
    max_request_bytes: float = math.inf
    audio_types: Collection[str] | None = ()
    video_types: Collection[str] | None = ()
    url_schemes: tuple[str, ...] = ("http://", "https://")
    from_assistant: bool = False
    uploads_to: str | None = None
    upload_kinds: Collection[str] = ("image", "document")


TEXT_ONLY = MediaRules(image_types=(), document_types=())


def reason_to_refuse(file: MediaFile, rules: MediaRules) -> str | None:
    """Why the target cannot take this file in any request, if it cannot."""
    part = file.part
    plural, types, urls, max_bytes = {
        "image": ("images", rules.image_types, rules.image_urls, rules.max_image_bytes),
        "document": (
            "documents",
            rules.document_types,
            rules.document_urls,
            rules.max_document_bytes,
        ),
        "audio": ("audio", rules.audio_types, rules.document_urls, math.inf),
        "video": ("video", rules.video_types, rules.document_urls, math.inf),
    }[part.type]
    if types is not None and not types:
        return f"the model takes no {plural}"
    if file.damaged:
        return "its data is empty or not base64"
    if part.file_id:
        if part.provider != rules.uploads_to:
            return f"it was uploaded to {part.provider}, and this provider cannot read it by its id"
        return None if part.type in rules.upload_kinds else f"this API takes no {plural} by id"
    if part.url:
        fetched = urls and part.url.lower().startswith(rules.url_schemes)
        unknown_target = urls and types is None  # it may read a scheme of its own, such as gs:
        return None if fetched or unknown_target else "the provider cannot fetch it by its URL"
    if types is not None and part.media_type not in types:
        return f"it is {str(part.media_type)[:80]}, and the model takes {', '.join(types)}"
    if file.size > max_bytes:
        return f"it has {file.size:,} bytes as base64, and the limit is {max_bytes:,.0f}"
    if any(side > rules.max_side_pixels for side in file.sides):
        shape = " by ".join(map(str, file.sides))
        return f"it is {shape} pixels, and a side may have at most {rules.max_side_pixels:.0f}"
    return None
