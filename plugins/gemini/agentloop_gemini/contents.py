"""Writes messages as Gemini's `contents`."""

import base64
import mimetypes
from urllib.parse import urlsplit

from agentloop.transcript import MediaPart, Message, ToolCallPart, ToolResultPart
from agentloop.wire import Json, safe_name
from agentloop.wire.media import PDF, MediaRules

# Google's stand-in for the signature of a part that this model did not make.
UNSIGNED = {"thoughtSignature": base64.b64encode(b"skip_thought_signature_validator").decode()}

_IMAGES = ("image/png", "image/jpeg", "image/webp", "image/heic", "image/heif")
_TEXTS = ("text/plain", "text/csv", "text/html", "text/markdown", "text/xml")
_AUDIO = "wav mpeg aiff aac ogg flac mp4 webm"
_VIDEO = "mp4 mpeg quicktime webm 3gpp x-flv x-msvideo x-ms-wmv"
MEDIA = MediaRules(
    _IMAGES,
    PDF + _TEXTS,
    audio_types=tuple(f"audio/{name}" for name in _AUDIO.split()),
    video_types=tuple(f"video/{name}" for name in _VIDEO.split()),
    url_schemes=("http://", "https://", "gs://"),
    max_files=3000,
    max_request_bytes=100_000_000,
    from_assistant=True,
)
_TYPES_IN_RESULTS = ("image/png", "image/jpeg", "image/webp", "application/pdf", "text/plain")
# A URL must come with a type, and one such as YouTube's does not show any.
_USUAL_TYPES = {
    "image": "image/jpeg",
    "document": "application/pdf",
    "audio": "audio/mpeg",
    "video": "video/mp4",
}
# A name must start with a letter or an underscore. None of ours holds a dot, so this is reversible.
_NAME_PREFIX = "tool."


def wire_name(name: str) -> str:
    """The name under which Gemini knows a tool."""
    name = safe_name(name)
    return name if name[0].isalpha() or name[0] == "_" else _NAME_PREFIX + name


def own_name(name: str) -> str:
    """The reverse of `wire_name`. The model sometimes adds the namespace that it sees tools in."""
    return name.removeprefix("default_api.").removeprefix("default_api:").removeprefix(_NAME_PREFIX)


def function_call(call: ToolCallPart) -> Json:
    """The field `functionCall`."""
    return {"id": call.id, "name": wire_name(call.tool_name), "args": call.arguments}


def model_turn(message: Message) -> Json:
    """A turn that has no signatures of this model's. Only its first call needs one."""
    parts: list[Json] = []
    signature = UNSIGNED
    for part in message.content:
        if part.type == "text":
            parts.append({"text": part.text})
        elif part.type == "tool_call":
            parts.append({"functionCall": function_call(part), **signature})
            signature = {}
        elif part.type == "image" and part.data and part.media_type in _IMAGES:
            parts.append(_file(part) | UNSIGNED)
        elif isinstance(part, MediaPart):
            parts.append({"text": f"[The generated {part.type} is not shown.]"})
    return {"role": "model", "parts": parts}


def user_turns(message: Message, media_in_results: bool) -> list[Json]:
    """A turn of results and a turn of all else: the first must hold one part for each call."""
    results: list[Json] = []
    said: list[Json] = []
    for result in message.tool_results:
        inside = [part for part in result.media if media_in_results and _fits_in_result(part)]
        after = [part for part in result.media if not (inside and _fits_in_result(part))]
        results.append({"functionResponse": _function_response(result, inside, bool(after))})
        if after:
            label = f"Files from the call {result.call_id} of {wire_name(result.tool_name)}:"
            said += [{"text": label}, *map(_file, after)]
    for part in message.content:
        if part.type == "text":
            said.append({"text": part.text})
        elif isinstance(part, MediaPart):
            said.append(_file(part))
    return [{"role": "user", "parts": parts} for parts in (results, said) if parts]


def _fits_in_result(part: MediaPart) -> bool:
    return bool(part.data) and part.media_type in _TYPES_IN_RESULTS


def _function_response(result: ToolResultPart, media: list[MediaPart], more: bool) -> Json:
    # JSON stays text: in an object, the API would take each "$ref" for the name of a file.
    text = result.content
    if more:
        text = f"{text}\n[Its files follow in the next user message.]".lstrip("\n")
    response = {"error" if result.is_error else "output": text}
    fields: Json = {"id": result.call_id, "name": wire_name(result.tool_name), "response": response}
    return {**fields, "parts": list(map(_file, media))} if media else fields


def _file(part: MediaPart) -> Json:
    if part.url is None:
        return {"inlineData": {"mimeType": part.media_type, "data": part.data}}
    media_type = part.media_type or mimetypes.guess_type(urlsplit(part.url).path)[0]
    return {"fileData": {"mimeType": media_type or _USUAL_TYPES[part.type], "fileUri": part.url}}


def without_ids(turn: Json) -> Json:
    """A turn for a version of the API that pairs calls and results by their order."""
    parts = [dict(part) for part in turn["parts"]]
    for part in parts:
        for kind in part.keys() & {"functionCall", "functionResponse"}:
            part[kind] = {name: value for name, value in part[kind].items() if name != "id"}
    return {**turn, "parts": parts}
