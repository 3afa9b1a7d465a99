"""The Chat Completions API: requests."""

from __future__ import annotations

from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, cast

from agentloop.errors import ConfigurationError
from agentloop.provider import ModelRequest, Usage
from agentloop.transcript import MediaPart, Message, Origin, TextPart
from agentloop.wire import Decoded, Items, Json
from agentloop_openai.chat_reply import read_completion, wire_call
from agentloop_openai.chat_stream import ChatStream
from agentloop_openai.codec import OpenAIStyleCodec, refuse_media, said_in, without
from agentloop_openai.failures import failure_in
from agentloop_openai.quirks import NINE_CHARACTERS, Quirks
from agentloop_openai.usage import read_usage

if TYPE_CHECKING:
    from openai.types import chat as sdk
    from openai.types.chat.completion_create_params import CompletionCreateParamsBase
    from openai.types.shared_params import FunctionDefinition

_BRIDGE = "OK"


class ChatCodec(OpenAIStyleCodec):
    """Chat Completions, for one model on one kind of server."""

    api = "chat"

    def __init__(self, model: str, quirks: Quirks) -> None:
        super().__init__(model, quirks)
        if self.traits.is_mistrals:
            quirks = quirks._replace(call_id=NINE_CHARACTERS, user_after_tool=False)
        if quirks.openai_features and self.traits.tools_on_chat == "without_reasoning":
            quirks = quirks._replace(tools_need_no_effort=True)
        self.take(quirks)

    def take(self, quirks: Quirks) -> None:
        """The part that holds a document decides which documents can be sent."""
        super().take(quirks)
        self.media = self.media._replace(upload_kinds=("document",))
        if quirks.documents is None:
            self.media = self.media._replace(document_types=())
        elif quirks.documents in ("file", "image_url"):
            self.media = self.media._replace(document_urls=False)

    @cached_property
    def _bridge(self) -> Message:
        return Message(role="assistant", content=(TextPart(text=_BRIDGE),))

    def adapt(self, request: ModelRequest) -> ModelRequest:
        """Make up for what the server lacks, or refuse."""
        request = super().adapt(request)
        if request.tool_choice and not self.quirks.tool_choice:
            if request.tool_choice == "required":
                raise ConfigurationError("This server cannot force a call: remove tool_choice.")
            if request.tool_choice == "none":
                request = request.model_copy(update={"tools": ()})
        if request.tools and self.quirks.openai_features and self.traits.tools_on_chat == "no":
            raise ConfigurationError(
                f"{self.model} calls tools only on the Responses API: use the provider openai "
                "with OPENAI_API=responses, or choose another model."
            )
        if not self.quirks.user_after_tool:
            request = request.model_copy(update={"messages": self._alternating(request.messages)})
        return request

    def _alternating(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        """The messages, with a word from the assistant wherever it had none between two others."""
        spoken = [m for m in messages if m.role == "user" or m.tool_calls or m.text.strip()]
        bridged = spoken[:1]
        for before, message in pairwise(spoken):
            if before.role == message.role == "user":
                bridged.append(self._bridge)
            bridged.append(message)
        return tuple(bridged)

    def encode_settings(self, request: ModelRequest, stream: bool) -> Json:
        """The fields that are set."""
        fields: CompletionCreateParamsBase = {"model": self.model, "messages": ()}
        temperature, effort = self.tuning(request)
        if temperature is not None:
            fields["temperature"] = temperature
        if effort:
            fields["reasoning_effort"] = effort
        if request.stop_sequences:
            if (most := self.quirks.most_stop_sequences) and len(request.stop_sequences) > most:
                raise ConfigurationError(f"This provider takes at most {most} stop_sequences.")
            fields["stop"] = request.stop_sequences
        if choice := self.tool_choice(request):
            fields["tool_choice"] = choice
        if request.tools and request.parallel_tool_calls is not None:
            fields["parallel_tool_calls"] = request.parallel_tool_calls
        if output := request.output_schema:
            schema, strict = self.constrained(output.name, output.json_schema)
            fields["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": output.name, "schema": schema, "strict": strict},
            }
        stream = stream or self.quirks.always_stream
        if stream and self.quirks.stream_options:
            fields["stream_options"] = {"include_usage": True}
        names = self.quirks.max_tokens_field, "max_completion_tokens", "max_tokens"
        settings = {**fields, **self.limit(request, *names), **self.cache_settings(request)}
        return self.accepted({**settings, "stream": True} if stream else settings)

    def encode_tools(self, request: ModelRequest) -> Items:
        """Each local tool in its envelope."""
        tools: list[sdk.ChatCompletionFunctionToolParam] = []
        for tool in request.tools:
            schema, strict = self.constrained(tool.name, tool.parameters, tool.strict)
            function: FunctionDefinition = {
                "name": tool.name,
                "description": tool.description,
                "parameters": schema,
            }
            if strict:
                function["strict"] = True
            tools.append({"type": "function", "function": function})
        return tools

    def encode_preamble(self, request: ModelRequest) -> Items:
        """The system message, or an exchange in its place."""
        if not request.system:
            return []
        if self.quirks.system_role:
            return [{"role": "system", "content": self.system_content(request, "text")}]
        return [{"role": "user", "content": request.system}, self._turn({"content": _BRIDGE})]

    def replay(self, origin: Origin) -> Items:
        """The turn as it came, as far as the server takes that from a client."""
        return [self._turn(turn) for turn in origin.raw]

    def _turn(self, fields: Json) -> Json:
        turn = {"role": "assistant", **self.quirks.foreign_turn, **fields}
        if refused := self.quirks.refused_in_history - {"id"}:
            turn = without(turn, refused)
            if "tool_calls" in turn:
                turn["tool_calls"] = [without(call, refused) for call in turn["tool_calls"]]
        return turn

    def encode_message(self, message: Message) -> Items:
        """One message for each result, and one for the rest. Results hold only text."""
        if message.role == "assistant":
            return [self._foreign_turn(message)]
        items: list[sdk.ChatCompletionMessageParam] = []
        said: list[TextPart | MediaPart] = []
        for result in message.tool_results:
            text = self.result_text(result)
            if result.media:
                text = f"{text}\n[Its files follow in the next user message.]".lstrip("\n")
                label = f"Files from the call {result.call_id} of {result.tool_name}:"
                said += [TextPart(text=label), *result.media]
            items.append({"role": "tool", "tool_call_id": result.call_id, "content": text})
        said += said_in(message)
        if said and items and not self.quirks.user_after_tool:
            items.append(cast("sdk.ChatCompletionMessageParam", self._turn({"content": _BRIDGE})))
        if len(said) == 1 and said[0].type == "text":
            items.append({"role": "user", "content": said[0].text})
        elif said:
            items.append({"role": "user", "content": [self._content(part) for part in said]})
        return items

    def _foreign_turn(self, message: Message) -> Json:
        refuse_media(message)
        turn: Json = {"content": message.text} if message.text else {}
        if calls := message.tool_calls:
            turn["tool_calls"] = [{**wire_call(call), **self.quirks.foreign_call} for call in calls]
        return self._turn(turn)

    def _content(self, part: TextPart | MediaPart) -> sdk.ChatCompletionContentPartParam:
        if part.type == "text":
            return {"type": "text", "text": part.text}
        if part.file_id:
            return {"type": "file", "file": {"file_id": part.file_id}}
        form = self.quirks.documents
        if part.type == "image" or form == "image_url":
            return {"type": "image_url", "image_url": {"url": part.as_url()}}
        if form == "document_url":
            return cast("sdk.ChatCompletionContentPartParam", {"type": form, form: part.as_url()})
        name = part.name or "document.pdf"
        return {"type": "file", "file": {"filename": name, "file_data": part.as_url()}}

    def decode(self, reply: Json, request: ModelRequest) -> Decoded:
        """Read the first choice."""
        if failure := failure_in(reply) or failure_in(reply["choices"][0]):
            raise self.error(failure)
        return self.checked(read_completion(reply, request, self.usage(reply)), reply, request)

    def usage(self, reply: Any) -> Usage | None:
        """The usage of a reply or a chunk."""
        return read_usage(reply, "prompt_tokens", "completion_tokens")

    def stream_decoder(self) -> ChatStream:
        """A decoder for one stream."""
        return ChatStream(self.error, self.usage)
