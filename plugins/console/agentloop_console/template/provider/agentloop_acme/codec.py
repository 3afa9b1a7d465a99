"""The API's JSON, with no I/O. The kit turns a failure on an odd reply into a retry."""

import json

from agentloop.provider import ModelRequest, StopReason, Usage
from agentloop.transcript import Message, Part, TextPart, ToolCallPart
from agentloop.wire import Codec, Decoded, Items, Json, safe_name, schema_in_prompt, tool_call
from agentloop.wire.media import TEXT_ONLY
from agentloop.wire.schemas import SchemaRules

from .stream import Stream

STOP_REASONS = {
    "stop": StopReason.END_TURN,
    "tool_calls": StopReason.END_TURN,  # it becomes TOOL_USE if a call is really there
    "length": StopReason.MAX_TOKENS,
    "content_filter": StopReason.REFUSAL,
    "error": StopReason.ERROR,
}


class AcmeCodec(Codec):
    """The API, for one model."""

    api = "acme-v1"
    # What the server takes. The kit refuses a user's other files, and puts a note for a tool's.
    media = TEXT_ONLY
    schemas = SchemaRules()

    def adapt(self, request: ModelRequest) -> ModelRequest:
        """Ask for a typed result in the prompt, for want of a schema mode."""
        return schema_in_prompt(request)

    def encode_settings(self, request: ModelRequest, stream: bool) -> Json:
        """Send what is set. An option that only tunes may be left out, with a warning."""
        for option in ("reasoning_effort", "cache"):
            if getattr(request, option):
                self.ignore(option)
        fields = {
            "model": self.model,
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "stop": request.stop_sequences or None,
            "tool_choice": request.tool_choice if request.tools else None,
            "parallel_tool_calls": request.parallel_tool_calls if request.tools else None,
            "stream": stream or None,
            "stream_options": {"include_usage": True} if stream else None,
        }
        return {name: value for name, value in fields.items() if value is not None}

    def encode_tools(self, request: ModelRequest) -> Items:
        """Put each tool in the API's envelope."""
        schemas = [tool.model_dump(exclude={"strict"}) for tool in request.tools]
        return [{"type": "function", "function": schema} for schema in schemas]

    def encode_preamble(self, request: ModelRequest) -> Items:
        """Put the system prompt first."""
        return [{"role": "system", "content": request.system}] if request.system else []

    def encode_message(self, message: Message) -> Items:
        """Write one message. It holds only the files that `media` allows."""
        if message.role == "assistant":
            return [_assistant(message.text, message.tool_calls)]
        results = message.tool_results
        items = [{"role": "tool", "tool_call_id": r.call_id, "content": r.content} for r in results]
        return [*items, {"role": "user", "content": message.text}] if message.text else items

    def decode(self, reply: Json, request: ModelRequest) -> Decoded:
        """Read a reply, whether it came whole or was rebuilt from a stream."""
        if reply.get("error"):
            raise self.error(reply)
        choice = reply["choices"][0]
        text, finish = choice["message"].get("content") or "", choice.get("finish_reason")
        seen: set[str] = set()
        calls = [
            tool_call(c.get("id"), c["function"]["name"], c["function"].get("arguments"), seen)
            for c in choice["message"].get("tool_calls") or ()
        ]
        content: list[Part] = [TextPart(text=text)] if text else []
        return Decoded(
            content=[*content, *calls],
            raw=[_assistant(text, calls)],
            stop_reason=STOP_REASONS.get(finish, StopReason.UNKNOWN),
            raw_stop_reason=finish,
            usage=self.usage(reply) or Usage(),
            model=reply.get("model"),
        )

    def usage(self, reply: Json) -> Usage | None:
        """Read the tokens. The kit asks this of a failed reply too, since that may be billed."""
        if not (counts := reply.get("usage")):
            return None
        return Usage(
            input_tokens=counts.get("prompt_tokens", 0),
            output_tokens=counts.get("completion_tokens", 0),
            input_includes_cached=True,
        )

    def stream_decoder(self) -> Stream:
        """Start on one stream."""
        return Stream(self)


def _assistant(text: str, calls: list[ToolCallPart]) -> Json:
    message: Json = {"role": "assistant", "content": text}
    for call in calls:
        function = {"name": safe_name(call.tool_name), "arguments": json.dumps(call.arguments)}
        item = {"id": call.id, "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(item)
    return message
