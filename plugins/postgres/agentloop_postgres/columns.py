"""The form in which names and JSON are stored. PostgreSQL's text and jsonb cannot hold NUL."""

import json
import zlib

from agentloop.errors import StoreError
from agentloop.record import well_formed

COMPRESSION_LEVEL = 4  # higher ones take much longer on an image, and save little

# Most rows are too short to compress unaided, and are mostly these words. Stored rows cannot be
# read without exactly this text, so it never changes.
_COMMON_WORDS = (
    b'{"conversation_id":"","correlation_id":null,"parent_id":null,"agent_name":null,"provider":"",'
    b'"model":"","iteration_limit":50,"deadline_seconds":600.0,"status":"completed","iterations":1,'
    b'"elapsed_seconds":0.0,"tool_calls":{},"tool_errors":{},"provider_retries":0,"usage":{},'
    b'"input_includes_cached":true},"estimated_cost_usd":null,"spent":{"tokens":0,"usd":null},'
    b'"model_seconds":0.0,"tool_seconds":0.0,"retry_wait_seconds":0.0,"tool_duration_seconds":{},'
    b'"max_repeated_tool_calls":1,"stalled":false,"timeline":null,"spans":null,"error_type":null,'
    b'"provider_status_code":null,"error_phase":null,"error_request_sent":null,'
    b'"error_request_id":null,"error_attempts_sent":null,"failed_attempts":[],"handoffs":[],'
    b'"compactions":0,"steering_messages":0,"cache_hit_rate":null}'
    b'{"kind":"charge","provider":"","model":"","usage":{"input_tokens":0,"output_tokens":0,'
    b'"cache_read_tokens":null,"cache_write_tokens":null,"reasoning_tokens":null,"cost_usd":null,'
    b'"input_includes_cached":false},"estimated_cost_usd":null,"outcome":"kept",'
    b'"sub_agent":false}\n'
    b'{"content":[{"type":"text","text":"","citations":[]}],"origin":{"provider":"","api":"",'
    b'"model":"","raw":[{"type":""}],"state":{},"checksum":0},"role":"assistant",'
    b'"stop_reason":"end_turn","role":"user","stop_reason":null,{"kind":"budget_start"}\n'
    b'{"content":[{"type":"tool_call","id":"call_","tool_name":"","arguments":{},"unparsed":null}],'
    b'"origin":null,"role":"assistant","stop_reason":"tool_use","id":null,"metadata":{},'
    b'"generated":false,"interrupted":false}\n{"call_id":"call_","withdrawn":false}\n'
    b'{"type":"tool_result","call_id":"call_","tool_name":"","content":"","is_error":false,'
    b'"media":[]}'
)


def to_column(text: str | None) -> str | None:
    """A name or an id, escaped as within a JSON string."""
    return text and well_formed(json.dumps(text, ensure_ascii=False)[1:-1])


def from_column(text: str | None) -> str | None:
    """The reverse of `to_column`."""
    return text and str(json.loads(f'"{text}"'))


def compress(text: str) -> bytes:
    """The body of a row of entries, or of a summary."""
    compressor = zlib.compressobj(COMPRESSION_LEVEL, zdict=_COMMON_WORDS)
    return compressor.compress(text.encode()) + compressor.flush()


def decompress(body: bytes, conversation_id: str) -> str:
    """The reverse of `compress`, which also checks zlib's checksum."""
    decompressor = zlib.decompressobj(zdict=_COMMON_WORDS)
    try:
        text = decompressor.decompress(body)
    except zlib.error:
        raise damaged(conversation_id) from None
    if not decompressor.eof:
        raise damaged(conversation_id)
    return text.decode()


def damaged(conversation_id: str) -> StoreError:
    """The error for a conversation whose rows are not those that were written."""
    return StoreError(
        f"The stored conversation {conversation_id!r} is damaged: some of its rows are missing or "
        "changed. Restore the database from a backup, or delete the conversation."
    )
