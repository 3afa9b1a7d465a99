import json
from contextlib import ExitStack

import pytest
from google.genai import types

from agentloop import Agent, ModelOptions

FIELDS = {
    "contents": types.Content,
    "systemInstruction": types.Content,
    "tools": types.Tool,
    "toolConfig": types.ToolConfig,
    "generationConfig": types.GenerationConfig,
}


def check_with_the_sdk(body):
    """The SDK's types refuse an unknown field, and warn of an unknown value of an enum."""
    assert body.keys() <= {*FIELDS, "continuationToken"}
    for name in body.keys() & FIELDS:
        for given in body[name] if isinstance(body[name], list) else [body[name]]:
            parsed = FIELDS[name].model_validate_json(json.dumps(given))
            written = parsed.model_dump(mode="json", by_alias=True, exclude_none=True)
            assert written.keys() == given.keys()


@pytest.fixture
def gemini(server):
    """Makes agents on the scripted server. Keywords that name a model option become one.

    Afterwards, every request that they sent is checked against the types of google-genai.
    """

    def make(tools=(), model="gemini-4-hydrogen", env=None, **arguments):
        options = {
            name: arguments.pop(name) for name in arguments.keys() & ModelOptions.model_fields
        }
        variables = {
            "GEMINI_API_KEY": "fake-key",
            "GEMINI_BASE_URL": server.url,
            "GEMINI_MODEL": model,
            "LLM_PROVIDER": "gemini",
            "LLM_RETRY_WAIT_SECONDS": "0.001",
            **(env or {}),
        }
        agent = Agent.from_env(variables, tools, model_options=ModelOptions(**options), **arguments)
        return opened.enter_context(agent)

    with ExitStack() as opened:
        yield make
    for request in server.requests:
        check_with_the_sdk(request.json)
