import os
from contextlib import ExitStack

import converse_rules
import pytest

from agentloop import Agent, ModelOptions


@pytest.fixture(autouse=True)
def no_real_aws(monkeypatch, tmp_path):
    """botocore finds nothing of this machine's, and asks no metadata service."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))


@pytest.fixture
def on_bedrock(server):
    """Makes agents on the scripted server, and checks every request that they sent.

    Keywords that name a model option become one.
    """

    def make(tools=(), model="global.anthropic.claude-sonnet-5-6", env=None, **arguments):
        names = arguments.keys() & ModelOptions.model_fields
        options = ModelOptions(**{name: arguments.pop(name) for name in names})
        variables = {
            "LLM_PROVIDER": "bedrock",
            "LLM_RETRY_WAIT_SECONDS": "0.001",
            "BEDROCK_API_KEY": "fake-key",
            "BEDROCK_BASE_URL": server.url,
            "BEDROCK_MODEL": model,
            **(env or {}),
        }
        agent = Agent.from_env(variables, tools, model_options=options, **arguments)
        return opened.enter_context(agent)

    with ExitStack() as opened:
        yield make
    for request in server.requests:
        converse_rules.check_request(request)
