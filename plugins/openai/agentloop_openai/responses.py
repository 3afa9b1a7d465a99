"""The Responses API: requests. Nothing is stored at OpenAI, so each one holds the whole history."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from agentloop.errors import BadRequestError, ConfigurationError, ProviderError
from agentloop.provider import HostedTool, ModelRequest, Usage
from agentloop.transcript import (
    MediaPart,
    Message,
    Origin,
    TextPart,
    ToolResultPart,
)
from agentloop.wire import Decoded, Items, Json
from agentloop_openai.codec import (
    OpenAIStyleCodec,
    approximate,
    arguments_text,
    hosted_options,
    refuse_media,
    said_in,
)
from agentloop_openai.quirks import Quirks
from agentloop_openai.responses_replay import StaleTurns, as_input
from agentloop_openai.responses_reply import read_response, response_usage
from agentloop_openai.responses_search import blames_search, with_matching_namespaces
from agentloop_openai.responses_stream import ResponsesStream

if TYPE_CHECKING:
    from openai.types import responses as sdk
    from openai.types.responses.response_create_params import ResponseCreateParamsBase

HOSTED_TOOLS: dict[str, sdk.ResponseIncludable] = {
    "web_search": "web_search_call.action.sources",
    "code_execution": "code_interpreter_call.outputs",
}
"""Each kind, with what a request must include for the reply to say what came of it."""


class ResponsesCodec(OpenAIStyleCodec):
    """Responses, for one model on one kind of server."""

    api = "responses"
    history_field = "input"
    call_id = re.compile(r"[A-Za-z0-9_-]{1,64}")

    def __init__(self, model: str, quirks: Quirks) -> None:
        # This API also reads text, spreadsheets and office files.
        super().__init__(model, quirks._replace(media=quirks.media._replace(document_types=None)))
        self._stale = StaleTurns()
        self.searches_tools = quirks.openai_features and self.traits.searches_tools

    def adapt(self, request: ModelRequest) -> ModelRequest:
        """Also keep the calls of found tools in step with how those tools are declared."""
        return super().adapt(with_matching_namespaces(request, self._is_replayed))

    def _is_replayed(self, message: Message) -> bool:
        origin = message.intact_origin()
        is_ours = origin is not None and (origin.api, origin.model) == (self.api, self.model)
        return origin is not None and is_ours and self.can_replay(origin)

    def encode_settings(self, request: ModelRequest, stream: bool) -> Json:
        """The fields that are set."""
        if request.stop_sequences:
            raise ConfigurationError(
                "The Responses API has no stop sequences. Remove stop_sequences, or set "
                "OPENAI_API=completions."
            )
        fields: ResponseCreateParamsBase = {"model": self.model, "store": False}
        temperature, effort = self.tuning(request)
        if temperature is not None:
            fields["temperature"] = temperature
        if effort:
            fields["reasoning"] = {"effort": effort}
            summaries = self.traits.reasons and "reasoning.summary" not in self.quirks.refused
            if summaries and effort != "none":
                fields["reasoning"] = {"effort": effort, "summary": "auto"}
        if output := request.output_schema:
            schema, strict = self.constrained(output.name, output.json_schema)
            fields["text"] = {
                "format": {
                    "type": "json_schema",
                    "name": output.name,
                    "schema": schema,
                    "strict": strict,
                }
            }
        self._add_tool_settings(request, fields)
        limit = self.limit(request, "max_output_tokens")
        settings = {**fields, **limit, **self.cache_settings(request)}
        stream = stream or self.quirks.always_stream
        return self.accepted({**settings, "stream": True} if stream else settings)

    def _add_tool_settings(self, request: ModelRequest, fields: ResponseCreateParamsBase) -> None:
        if choice := self.tool_choice(request):
            fields["tool_choice"] = choice
        if request.tools and request.parallel_tool_calls is not None:
            fields["parallel_tool_calls"] = request.parallel_tool_calls
        include = [HOSTED_TOOLS[t.kind] for t in request.hosted_tools if t.kind in HOSTED_TOOLS]
        if self.traits.reasons is not False:
            include.append("reasoning.encrypted_content")
        if include:
            fields["include"] = include
        for tool in request.hosted_tools:
            if "max_uses" in tool.options:
                if len(request.hosted_tools) > 1:
                    raise ConfigurationError(
                        "OpenAI has one limit for all hosted tools, so max_uses works only where "
                        "web_search is the only one."
                    )
                fields["max_tool_calls"] = tool.options["max_uses"]

    def encode_tools(self, request: ModelRequest) -> Items:
        """Local tools, then hosted ones. `strict` is always stated, as its default is true."""
        tools: list[sdk.ToolParam] = []
        for tool in request.tools:
            schema, strict = self.constrained(tool.name, tool.parameters, tool.strict)
            function: sdk.FunctionToolParam = {
                "type": "function",
                "name": tool.name,
                "parameters": schema,
                "strict": strict,
            }
            if tool.description:
                function["description"] = tool.description
            if tool.deferred:
                function["defer_loading"] = True
            tools.append(function)
        if any(tool.deferred for tool in request.tools):
            tools.append({"type": "tool_search"})
        return [*tools, *map(_hosted, request.hosted_tools)]

    def encode_preamble(self, request: ModelRequest) -> Items:
        """The system prompt. As `instructions`, newer models would put it outside the cache."""
        role = "developer" if self.traits.is_openais else "system"
        if not request.system:
            return []
        return [{"role": role, "content": self.system_content(request, "input_text")}]

    def can_replay(self, origin: Origin) -> bool:
        """Whether the server still knows what the turn refers to."""
        return super().can_replay(origin) and origin not in self._stale

    def replay(self, origin: Origin) -> Items:
        """The output items, as far as the server takes them from a client."""
        return [as_input(item, self.quirks.refused_in_history) for item in origin.raw]

    def learn(self, error: ProviderError, request: ModelRequest) -> bool:
        """Also stop referring to what the server has forgotten."""
        refused = isinstance(error, BadRequestError)
        if refused and self._stale.learn(str(error), request.messages):
            return True
        if refused and self.searches_tools and blames_search(str(error), request):
            self.searches_tools = False
            return True
        return super().learn(error, request)

    def encode_message(self, message: Message) -> Items:
        """Items without ids of their own, which would send the server looking for stored ones."""
        items: list[sdk.ResponseInputItemParam] = []
        if message.role == "assistant":
            refuse_media(message)
            # Text goes first, since some servers take nothing between a call and its result.
            if message.text:  # llama-server needs the type
                items.append({"type": "message", "role": "assistant", "content": message.text})
            for call in message.tool_calls:
                items.append(
                    {
                        "type": "function_call",
                        "call_id": call.id,
                        "name": call.tool_name,
                        "arguments": arguments_text(call),
                    }
                )
            return items
        items += [_result(each, self.result_text(each)) for each in message.tool_results]
        said = said_in(message)
        if len(said) == 1 and said[0].type == "text":
            items.append({"role": "user", "content": said[0].text})
        elif said:
            items.append({"role": "user", "content": [_content(part) for part in said]})
        return items

    def decode(self, reply: Json, request: ModelRequest) -> Decoded:
        """Read the output items."""
        if reply.get("error") or reply.get("status") == "failed":
            raise self.error({"error": reply.get("error") or "The response failed."})
        return self.checked(read_response(reply, request), reply, request)

    def usage(self, reply: Any) -> Usage | None:
        """The usage of a response that gave no answer."""
        return response_usage(reply, ()) if reply.get("usage") else None

    def stream_decoder(self) -> ResponsesStream:
        """A decoder for one stream."""
        return ResponsesStream(self.error)


def _hosted(tool: HostedTool) -> sdk.ToolParam:
    if tool.kind == "code_execution":
        hosted_options(tool, ())
        return {"type": "code_interpreter", "container": {"type": "auto"}}
    options = hosted_options(tool, ("allowed_domains", "location", "max_uses"))
    search: sdk.WebSearchToolParam = {"type": "web_search"}
    if "allowed_domains" in options:
        search["filters"] = {"allowed_domains": options["allowed_domains"]}
    if "location" in options:
        search["user_location"] = approximate(options["location"])
    return search


def _result(result: ToolResultPart, text: str) -> sdk.ResponseInputItemParam:
    if not result.media:
        return {"type": "function_call_output", "call_id": result.call_id, "output": text}
    parts = [TextPart(text=text), *result.media] if text else result.media
    # The SDK types these parts apart from a message's, though they have the same fields.
    output: list[Any] = [_content(part) for part in parts]
    return {"type": "function_call_output", "call_id": result.call_id, "output": output}


def _content(part: TextPart | MediaPart) -> sdk.ResponseInputContentParam:
    if part.type == "text":
        return {"type": "input_text", "text": part.text}
    if part.file_id and part.type == "image":
        return {"type": "input_image", "file_id": part.file_id, "detail": "auto"}
    if part.file_id:
        return {"type": "input_file", "file_id": part.file_id}
    if part.type == "image":
        return {"type": "input_image", "image_url": part.as_url(), "detail": "auto"}
    if part.url:
        return {"type": "input_file", "file_url": part.url}
    name = part.name or "document.pdf"
    return {"type": "input_file", "filename": name, "file_data": part.as_url()}
