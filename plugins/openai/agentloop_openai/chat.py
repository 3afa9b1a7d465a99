"""The Chat Completions API: requests, and whole replies."""

from typing import Any, NamedTuple

from pydantic_core import to_json

from agentloop.errors import ConfigurationError, ProviderError
from agentloop.provider import ModelRequest, StopReason, Usage
from agentloop.transcript import Message, Part, TextPart, ToolCallPart
from agentloop.wire import Codec, Decoded, Items, Json, safe_name, schema_in_prompt, tool_call
from agentloop_openai.chat_stream import ChatStream
from agentloop_openai.failures import classify

_STOP_REASONS = {
    "stop": StopReason.END_TURN,
    "tool_calls": StopReason.END_TURN,  # ModelResponse makes it TOOL_USE if there is a call
    "length": StopReason.MAX_TOKENS,
    "content_filter": StopReason.REFUSAL,
    "error": StopReason.ERROR,
}


class ChatQuirks(NamedTuple):
    """Where servers of this API differ."""

    max_tokens_field: str = "max_tokens"


class ChatCodec(Codec):
    """Chat Completions, for one model on one kind of server."""

    api = "chat"

    def __init__(self, model: str, quirks: ChatQuirks) -> None:
        super().__init__(model)
        self.quirks = quirks

    def adapt(self, request: ModelRequest) -> ModelRequest:
        """Ask for a typed result in the prompt."""
        return schema_in_prompt(request)

    def encode_settings(self, request: ModelRequest, stream: bool) -> Json:
        """The fields that are set."""
        fields = {
            "model": self.model,
            self.quirks.max_tokens_field: request.max_tokens,
            "temperature": request.temperature,
            "stop": request.stop_sequences or None,
            "reasoning_effort": request.reasoning_effort,
            "tool_choice": request.tool_choice if request.tools else None,
            "parallel_tool_calls": request.parallel_tool_calls if request.tools else None,
            "stream": stream or None,
            "stream_options": {"include_usage": True} if stream else None,
        }
        return {name: value for name, value in fields.items() if value is not None}

    def encode_tools(self, request: ModelRequest) -> Items:
        """Each tool in its envelope."""
        return [
            {"type": "function", "function": tool.model_dump(exclude={"strict"})}
            for tool in request.tools
        ]

    def encode_preamble(self, request: ModelRequest) -> Items:
        """The system message."""
        return [{"role": "system", "content": request.system}] if request.system else []

    def encode_message(self, message: Message) -> Items:
        """One message for each result, and one for the rest."""
        results = message.tool_results
        if any(p.type in ("image", "document") for p in message.content) or any(
            result.media for result in results
        ):
            raise ConfigurationError("Chat Completions is sent no images or documents.")
        if message.role == "assistant":
            return [_assistant(message.text, message.tool_calls)]
        items = [{"role": "tool", "tool_call_id": r.call_id, "content": r.content} for r in results]
        return [*items, {"role": "user", "content": message.text}] if message.text else items

    def decode(self, reply: Json, request: ModelRequest) -> Decoded:
        """Read the first choice."""
        if reply.get("error"):
            raise self.error(reply)
        choice = reply["choices"][0]
        message, finish = choice["message"], choice.get("finish_reason")
        text = message.get("content") or message.get("refusal") or ""
        seen: set[str] = set()
        calls = [
            tool_call(c.get("id"), c["function"].get("name"), c["function"].get("arguments"), seen)
            for c in message.get("tool_calls") or ()
        ]
        content: list[Part] = [TextPart(text=text), *calls] if text else [*calls]
        stop = _STOP_REASONS.get(finish, StopReason.UNKNOWN)
        stop = StopReason.REFUSAL if message.get("refusal") else stop
        usage = _usage(reply.get("usage") or {})
        return Decoded(content, [_assistant(text, calls)], stop, finish, usage, reply.get("model"))

    def stream_decoder(self) -> ChatStream:
        """A decoder for one stream."""
        return ChatStream(self.error)

    def error(self, body: Any, status: int | None = None) -> ProviderError:
        """Classify by code and type, and else by status."""
        return classify(body, status)


def _assistant(text: str, calls: list[ToolCallPart]) -> Json:
    message: Json = {"role": "assistant", "content": text} if text else {"role": "assistant"}
    if calls:
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": safe_name(call.tool_name),
                    "arguments": to_json(call.arguments).decode(),
                },
            }
            for call in calls
        ]
    return message


def _usage(usage: Json) -> Usage:
    inputs = usage.get("prompt_tokens_details") or {}
    outputs = usage.get("completion_tokens_details") or {}
    return Usage(
        input_tokens=usage.get("prompt_tokens") or 0,
        output_tokens=usage.get("completion_tokens") or 0,
        cache_read_tokens=inputs.get("cached_tokens"),
        cache_write_tokens=inputs.get("cache_write_tokens"),
        reasoning_tokens=outputs.get("reasoning_tokens"),
        input_includes_cached=True,
    )
