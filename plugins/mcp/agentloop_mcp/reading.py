"""The requests for resources and prompts. Each runs on its connection's event loop."""

import json
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from mcp import Client, MCPError, types

from agentloop.transcript import Message, TextPart, Transcript
from agentloop_mcp.results import Piece, is_for_model, read_block, read_contents
from agentloop_mcp.session import all_pages


async def list_resources(client: Client) -> list[types.Resource | types.ResourceTemplate]:
    """The resources, and then the templates."""
    if client.server_capabilities.resources is None:
        return []
    resources = await all_pages(client.list_resources, "resources")
    try:
        return resources + await all_pages(client.list_resource_templates, "resource_templates")
    except MCPError as error:
        if error.code != types.METHOD_NOT_FOUND:  # many servers have resources but no templates
            raise
    return resources


async def read_resource(uri: str, client: Client) -> list[Piece]:
    """Its text and media."""
    return [read_contents(each) for each in (await client.read_resource(uri)).contents]


async def list_prompts(client: Client) -> list[types.Prompt]:
    """The prompts."""
    has_prompts = client.server_capabilities.prompts is not None
    return await all_pages(client.list_prompts, "prompts") if has_prompts else []


async def get_prompt(name: str, arguments: Mapping[str, Any], client: Client) -> Transcript:
    """MCP has a message for each block, where we have one for each turn."""
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    given = [m for m in (await client.get_prompt(name, texts)).messages if is_for_model(m.content)]
    messages = []
    for role, turn in groupby(given, lambda message: message.role):
        pieces = [read_block(message.content) for message in turn]
        parts = tuple(TextPart(text=piece) if isinstance(piece, str) else piece for piece in pieces)
        messages.append(Message(role=role, content=parts))
    return Transcript(messages=messages)
