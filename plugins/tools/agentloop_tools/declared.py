"""Hosted tools that no codec knows. Each carries its own wire form, as anyone's helper can."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import urlsplit

from agentloop import HostedTool
from agentloop.errors import ConfigurationError
from agentloop.provider import Declaration, HostedItem
from agentloop.record import Json

MAX_FILE_RESULTS = 50
MCP_BETA = "mcp-client-2025-11-20"


def file_search(
    vector_store_ids: Iterable[str],
    *,
    max_results: int | None = None,
    filters: Mapping[str, Any] | None = None,
) -> HostedTool:
    """Let the model search files in OpenAI's vector stores.

    Args:
        vector_store_ids: The stores, which you have made and filled.
        max_results: The most passages that one search gives.
        filters: On the files' attributes, in OpenAI's form.
    """
    stores = _names("vector_store_ids", vector_store_ids)
    if max_results is not None:
        if type(max_results) is not int or not 1 <= max_results <= MAX_FILE_RESULTS:
            raise ConfigurationError(
                f"max_results must be from 1 to {MAX_FILE_RESULTS}, not {max_results!r}."
            )
    tool = _set(
        type="file_search",
        vector_store_ids=stores,
        max_num_results=max_results,
        filters=dict(filters) if filters else None,
    )
    call = HostedItem(
        match={"type": "file_search_call"},
        arguments={"query": "queries"},
        output=("results.text",),
        sources="results",
        title="filename",
        failed={"status": "failed"},
    )
    include = {"include": ["file_search_call.results"]}
    declaration = Declaration(tool=tool, fields=include, items=(call,))
    return HostedTool(kind="file_search", declarations={"responses": declaration})


def image_generation(
    *,
    model: str | None = None,
    size: str | None = None,
    quality: str | None = None,
    background: str | None = None,
    output_format: str | None = None,
) -> HostedTool:
    """Let an OpenAI model make images, which arrive as `ImagePart`s in its message.

    Args:
        model: The image model.
        size: Such as "1024x1536".
        quality: Such as "low" or "high".
        background: "transparent" or "opaque".
        output_format: Such as "png", "jpeg" or "webp".
    """
    options = _set(
        model=model, size=size, quality=quality, background=background, output_format=output_format
    )
    for name, value in options.items():
        if not (isinstance(value, str) and value.strip()):
            raise ConfigurationError(f"{name} must be text, not {value!r}.")
    call = HostedItem(
        match={"type": "image_generation_call"},
        arguments={"prompt": "revised_prompt"},
        output=("error.message",),
        failed={"status": "failed"},
        image="result",
        image_format="output_format",
    )
    declaration = Declaration(tool={"type": "image_generation", **options}, items=(call,))
    return HostedTool(kind="image_generation", declarations={"responses": declaration})


def remote_mcp(
    name: str, url: str, *, token: str | None = None, allowed_tools: Iterable[str] | None = None
) -> HostedTool:
    """Have OpenAI or Anthropic connect to an MCP server, and call its tools without asking.

    Args:
        name: Tells this server from the agent's others.
        url: Where the provider can reach it, over https.
        token: An access token for the server. The provider is given it with each request.
        allowed_tools: Offer only these of its tools.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name)):
        raise ConfigurationError(
            f"name must be a letter and then letters, digits, _ or -, not {name!r}."
        )
    if not _is_https(url):
        raise ConfigurationError("url must start with https://, and hold no user name or password.")
    if token is not None:
        if not (isinstance(token, str) and token.strip()):
            raise ConfigurationError("token must be text that is not blank.")
        token = token.strip().removeprefix("Bearer ")
    allowed = None if allowed_tools is None else _names("allowed_tools", allowed_tools)
    declarations = {
        "responses": _mcp_on_responses(name, url, token, allowed),
        "messages": _mcp_on_messages(name, url, token, allowed),
    }
    return HostedTool(kind="remote_mcp", declarations=declarations)


def _mcp_on_responses(
    name: str, url: str, token: str | None, allowed: list[str] | None
) -> Declaration:
    tool = _set(
        type="mcp",
        server_label=name,
        server_url=url,
        authorization=token,
        allowed_tools=allowed,
        require_approval="never",  # by default a reply stops to ask, which Messages cannot do
    )
    call = HostedItem(
        match={"type": "mcp_call"},
        arguments={"server": "server_label", "tool": "name", "arguments": "arguments"},
        output=("output", "error.message", "error.content.text", "error"),
        failed={"error": True, "status": "failed"},
    )
    return Declaration(tool=tool, items=(call,))


def _mcp_on_messages(
    name: str, url: str, token: str | None, allowed: list[str] | None
) -> Declaration:
    tool: Json = {"type": "mcp_toolset", "mcp_server_name": name}
    if allowed:
        tool["default_config"] = {"enabled": False}
        tool["configs"] = {each: {"enabled": True} for each in allowed}
    call = HostedItem(
        match={"type": "mcp_tool_use"},
        arguments={"server": "server_name", "tool": "name", "arguments": "input"},
    )
    result = HostedItem(
        match={"type": "mcp_tool_result"},
        id="tool_use_id",
        output=("content.text", "content.source.media_type", "content"),
        failed={"is_error": True},
    )
    return Declaration(
        tool=tool,
        fields={"mcp_servers": [_set(type="url", name=name, url=url, authorization_token=token)]},
        headers={"anthropic-beta": MCP_BETA},
        items=(call, result),
    )


def _set(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _names(argument: str, given: object) -> list[str]:
    """An empty list is an error, since a provider would read it as no limit at all."""
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
    if not (names and all(isinstance(name, str) and name.strip() for name in names)):
        raise ConfigurationError(f"{argument} must be a list of one or more names.")
    return list(dict.fromkeys(name.strip() for name in names))


def _is_https(url: object) -> bool:
    try:
        parts = urlsplit(url) if isinstance(url, str) else None
    except ValueError:
        return False
    return bool(parts and parts.scheme == "https" and parts.hostname and "@" not in parts.netloc)
