"""The kit for HTTP providers.

Give `WireClient` a `Codec` for the API's JSON and an `Endpoint` for the server. It supplies the
plain, streamed, sync and async calls, deadlines, pooling, history repair and typed errors.
"""

from agentloop.record import Json
from agentloop.secret import Secret
from agentloop.tools import schema_in_prompt
from agentloop.wire._client import WireClient
from agentloop.wire._codec import Codec, Decoded, Framing, Items, StreamDecoder, Target, tool_call
from agentloop.wire._endpoint import Endpoint, join_url
from agentloop.wire._failures import CONTEXT_OVERFLOW, error_class, error_message
from agentloop.wire._fragments import join_arguments
from agentloop.wire._history import Rebuilder, safe_name
from agentloop.wire._json import count_at, text_at, value_at
from agentloop.wire._system_prompts import SystemPrompts
from agentloop.wire.http import HttpRequest, Timeouts, Transport

__all__ = [
    "CONTEXT_OVERFLOW",
    "Codec",
    "Decoded",
    "Endpoint",
    "Framing",
    "HttpRequest",
    "Items",
    "Json",
    "Rebuilder",
    "Secret",
    "StreamDecoder",
    "SystemPrompts",
    "Target",
    "Timeouts",
    "Transport",
    "WireClient",
    "count_at",
    "error_class",
    "error_message",
    "join_arguments",
    "join_url",
    "safe_name",
    "schema_in_prompt",
    "text_at",
    "tool_call",
    "value_at",
]
