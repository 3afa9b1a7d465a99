"""The wordings in which Bedrock refuses a choice that we made. Each is a `ValidationException`."""

from enum import Enum

# For a model that refuses `maxTokens` without saying what it would take.
MODEST_MAX_TOKENS = (4096, 2048)
# These name `maxTokens` too, but are not about its size.
BLAMES_REASONING = r"budget_tokens|reasoning"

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


BLAMES_REPLAY = (
    r"invalid .?(signature|data).? in|thinking\.signature|bound to a different conversation"
    r"|thinking.{0,60}cannot be modified|encrypted.content|server.?tool.?use|system.?tool"
    r"|ContentBlock object at messages"
)
