"""The kit for HTTP providers.

Give `WireClient` a `Codec` for the API's JSON and an `Endpoint` for the server. It supplies the
plain, streamed, sync and async calls, deadlines, pooling, history repair and typed errors.
"""

from agentloop.record import Json
from agentloop.secret import Secret
from agentloop.tools import schema_in_prompt
from agentloop.wire._client import Endpoint, WireClient, join_url
from agentloop.wire._codec import Codec, Decoded, Items, StreamDecoder, tool_call
from agentloop.wire._failures import error_class, error_message
from agentloop.wire._history import Rebuilder, safe_name

__all__ = [
    "Codec",
    "Decoded",
    "Endpoint",
    "Items",
    "Json",
    "Rebuilder",
    "Secret",
    "StreamDecoder",
    "WireClient",
    "error_class",
    "error_message",
    "join_url",
    "safe_name",
    "schema_in_prompt",
    "tool_call",
]
