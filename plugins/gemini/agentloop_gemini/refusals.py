"""The wordings in which Gemini refuses a choice that we made. Each is an INVALID_ARGUMENT."""

from enum import Enum

# For a model that refuses `max_tokens` without saying what it would take.
MODEST_MAX_TOKENS = (8192,)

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


BLAMES_REPLAY = r"thought.?signature|continuation.?token|tool.?(call|response)\b"
