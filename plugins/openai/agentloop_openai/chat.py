"""The Chat Completions API: requests."""

from __future__ import annotations

import re
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, cast

from agentloop.errors import ConfigurationError
from agentloop.provider import ModelRequest
from agentloop.transcript import DocumentPart, ImagePart, Message, TextPart
from agentloop.wire import Decoded, Items, Json
from agentloop.wire.truncation import check_prompt
from agentloop_openai.chat_reply import read_completion, wire_call
from agentloop_openai.chat_stream import ChatStream
from agentloop_openai.codec import OpenAIStyleCodec, refuse_media, result_text, said_in
from agentloop_openai.quirks import MISTRAL_MODELS, Quirks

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
        # Their templates check ids, whoever serves them.
        if any(family in model.lower() for family in MISTRAL_MODELS):
            self.call_id = re.compile(r"[A-Za-z0-9]{9}")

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
        if not self.quirks.user_after_tool:
            messages = list(request.messages[:1])
            for before, message in pairwise(request.messages):
                silent = message.role == "assistant" and not (message.text or message.tool_calls)
                if before.tool_results and (message.role == "user" or silent):
                    messages.append(self._bridge)
                messages.append(message)
            request = request.model_copy(update={"messages": tuple(messages)})
        return request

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
            schema, strict = self.constrained(output.json_schema)
            fields["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": output.name, "schema": schema, "strict": strict},
            }
        if stream and self.quirks.stream_options:
            fields["stream_options"] = {"include_usage": True}
        limit = {self.quirks.max_tokens_field: request.max_tokens} if request.max_tokens else {}
        return {**fields, **limit, "stream": True} if stream else {**fields, **limit}

    def encode_tools(self, request: ModelRequest) -> Items:
        """Each local tool in its envelope."""
        tools: list[sdk.ChatCompletionFunctionToolParam] = []
        for tool in request.tools:
            schema, strict = self.constrained(tool.parameters, tool.strict)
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
        """The system message."""
        return [{"role": "system", "content": request.system}] if request.system else []

    def encode_message(self, message: Message) -> Items:
        """One message for each result, and one for the rest. Results hold only text."""
        if message.role == "assistant":
            return [self._foreign_turn(message)]
        items: list[sdk.ChatCompletionMessageParam] = []
        said: list[TextPart | ImagePart | DocumentPart] = []
        for result in message.tool_results:
            text = result_text(result)
            if result.media:
                text = f"{text}\n[Its files follow in the next user message.]".lstrip("\n")
                label = f"Files from the call {result.call_id} of {result.tool_name}:"
                said += [TextPart(text=label), *result.media]
            items.append({"role": "tool", "tool_call_id": result.call_id, "content": text})
        said += said_in(message)
        if said and items and not self.quirks.user_after_tool:
            items.append({"role": "assistant", "content": _BRIDGE})
        if len(said) == 1 and said[0].type == "text":
            items.append({"role": "user", "content": said[0].text})
        elif said:
            items.append({"role": "user", "content": [self._content(part) for part in said]})
        return items

    def _foreign_turn(self, message: Message) -> Json:
        refuse_media(message)
        turn: sdk.ChatCompletionAssistantMessageParam = {"role": "assistant"}
        if text := message.text:
            turn["content"] = text
        if not message.tool_calls:
            return {**turn}
        calls = [{**wire_call(call), **self.quirks.foreign_call} for call in message.tool_calls]
        return {**turn, **self.quirks.foreign_turn, "tool_calls": calls}

    def _content(
        self, part: TextPart | ImagePart | DocumentPart
    ) -> sdk.ChatCompletionContentPartParam:
        if part.type == "text":
            return {"type": "text", "text": part.text}
        if part.type == "image":
            return {"type": "image_url", "image_url": {"url": part.as_url()}}
        form = self.quirks.documents
        if form is None:
            raise ConfigurationError("This server takes no documents: send their text instead.")
        if form == "document_url":
            return cast("sdk.ChatCompletionContentPartParam", {"type": form, form: part.as_url()})
        if part.url and form == "file":
            raise ConfigurationError(
                "Chat Completions cannot fetch a document by its URL: download it, and use "
                "DocumentPart.from_bytes or from_path."
            )
        name = part.name or "document.pdf"
        return {"type": "file", "file": {"filename": name, "file_data": part.as_url()}}

    def decode(self, reply: Json, request: ModelRequest) -> Decoded:
        """Read the first choice."""
        if reply.get("error"):
            raise self.error(reply)
        if (choice := reply["choices"][0]).get("error"):
            raise self.error(choice)
        decoded = read_completion(reply)
        if not self.quirks.may_cut_prompt:
            return decoded
        ollama = reply.get("system_fingerprint") == "fp_ollama"
        state = check_prompt(request, decoded.usage.input_tokens, drops_messages=ollama)
        return decoded._replace(state=state) if state else decoded

    def stream_decoder(self) -> ChatStream:
        """A decoder for one stream."""
        return ChatStream(self.error)
