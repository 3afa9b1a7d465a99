"""Our HTTP providers against llama-server and Ollama, on each API that those serve."""

import pytest

from agentloop import Agent, ModelOptions
from agentloop.errors import ContextLengthExceeded
from agentloop.events import TextDelta
from agentloop.provider import ModelRequest
from agentloop.testing import MODES
from agentloop.transcript import Message

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]

SYNC_PLAIN, _, _, ASYNC_STREAMED = MODES


def count_stock(item: str) -> str:
    """Look up how many of an item are in the warehouse."""
    return "739 kettles are in stock."


@pytest.fixture(scope="module", params=["llama_server", "ollama"])
def url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["compatible", "openai", "anthropic"])
def agent(request, url):
    """An agent on Chat Completions, Responses or Messages."""
    env = {
        "COMPATIBLE_BASE_URL": f"{url}/v1",
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": "unused",
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "unused",
    }
    with Agent.from_env(
        env,
        [count_stock],
        model=f"{request.param}:smollm2",
        model_options=ModelOptions(temperature=0),
        max_tokens=64,
        max_iterations=3,
    ) as made:
        yield made


@pytest.mark.parametrize("mode", [SYNC_PLAIN, ASYNC_STREAMED], ids=str)
def test_the_model_calls_a_tool_and_answers_from_its_result(agent, mode):
    events = []
    result = mode.run(agent, "How many kettles are in stock?", events=events)

    [call] = result.transcript.messages[1].tool_calls
    assert call.tool_name == "count_stock"
    assert "kettle" in call.arguments["item"]
    assert "739" in result.text
    assert result.summary.status == "completed"
    assert result.summary.usage.total_input_tokens > 200
    assert result.summary.usage.output_tokens > 20
    deltas = [event.text for event in events if isinstance(event, TextDelta)]
    if mode.streamed:
        assert len(deltas) > 1
        assert "".join(deltas).endswith(result.text)


@pytest.mark.parametrize("mode", [SYNC_PLAIN, ASYNC_STREAMED], ids=str)
def test_a_prompt_beyond_the_context_is_an_error_even_where_the_server_cuts_it(agent, mode):
    prompt = "The warehouse holds kettles, lamps and stools. " * 100 + "What is in it?"
    request = ModelRequest(messages=(Message.from_prompt(prompt),), max_tokens=1)
    with pytest.raises(ContextLengthExceeded):
        mode.complete(agent.client, request)
