from contextlib import ExitStack

import pytest

from agentloop import Agent, ModelOptions


@pytest.fixture
def claude(server):
    """Makes agents on the scripted server. Keywords that name a model option become one."""

    def make(tools=(), model="claude-sonnet-5-6", env=None, **arguments):
        options = {
            name: arguments.pop(name) for name in arguments.keys() & ModelOptions.model_fields
        }
        variables = {
            "ANTHROPIC_API_KEY": "fake-key",
            "ANTHROPIC_BASE_URL": server.url,
            "ANTHROPIC_MODEL": model,
            "LLM_RETRY_WAIT_SECONDS": "0.001",
            **(env or {}),
        }
        agent = Agent.from_env(variables, tools, model_options=ModelOptions(**options), **arguments)
        return opened.enter_context(agent)

    with ExitStack() as opened:
        yield make
