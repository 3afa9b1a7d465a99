"""A client of the openai package as the transport, against a loopback server."""

import asyncio
import inspect

import httpx2
import openai
import pytest
from agentloop_openai.testing import chat_reply, error_reply, responses_reply
from scenes import add

from agentloop import Agent, errors
from agentloop.testing import call

KEY = "fake0credential0for0loopback"
REPLIES = {"responses": responses_reply, "completions": chat_reply}
VERSION = "2026-06-01-preview"
AZURE_PATHS = {
    "responses": f"/openai/responses?api-version={VERSION}",
    "completions": f"/openai/deployments/mine/chat/completions?api-version={VERSION}",
}


@pytest.fixture
def sdk_client(server):
    made = []

    def make(name, **credentials):
        # Nothing is kept alive, as an async client's connections would outlive their event loop.
        limits = httpx2.Limits(max_keepalive_connections=0)
        kind = httpx2.AsyncClient if "Async" in name else httpx2.Client
        where = {"base_url": f"{server.url}/v1"}
        if "Azure" in name:
            where = {"azure_endpoint": server.url, "api_version": VERSION}
        http = kind(trust_env=False, verify=False, limits=limits)
        made.append(getattr(openai, name)(**where, **credentials, http_client=http))
        return made[-1]

    yield make
    for client in made:
        if inspect.iscoroutine(closing := client.close()):
            asyncio.run(closing)


def through(client, api="responses", model="openai:mine"):
    env = {"OPENAI_API": api, "LLM_RETRY_WAIT_SECONDS": "0.001"}
    return Agent.from_env(env, [add], model=model, http_client=client)


@pytest.mark.parametrize("api", REPLIES)
@pytest.mark.parametrize("name", ["OpenAI", "AsyncOpenAI", "AzureOpenAI", "AsyncAzureOpenAI"])
def test_a_loop_runs_with_our_retries_and_no_key_variable(mode, server, sdk_client, name, api):
    server.add(error_reply(500), REPLIES[api](call("add", a=1, b=2)), REPLIES[api]("3"))
    client = sdk_client(name, api_key=KEY)
    with through(client, api) as agent:
        result = mode.run(agent)
    assert (result.text, result.summary.provider_retries, len(server.requests)) == ("3", 1, 3)
    last = server.requests[-1]
    if "Azure" in name:
        assert (last.path, last.headers["api-key"]) == (AZURE_PATHS[api], KEY)
    else:
        assert last.path.endswith(api)
        assert last.headers["authorization"] == f"Bearer {KEY}"
    assert not client.is_closed()


def test_an_entra_token_is_sent_and_kept_out_of_errors(mode, server, sdk_client):
    server.add(error_reply(401, f"{KEY} has expired."))
    client = sdk_client("AzureOpenAI", azure_ad_token_provider=lambda: KEY)
    with through(client) as agent, pytest.raises(errors.AuthError, match="expired") as caught:
        mode.run(agent)
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert KEY not in str(caught.value)


def test_azures_unknown_deployment_is_an_unknown_model(server, sdk_client):
    server.add(error_reply(404, code="DeploymentNotFound"))
    with pytest.raises(errors.ModelNotFound):
        through(sdk_client("AzureOpenAI", api_key=KEY)).run("Hello")


def test_a_compatible_server_takes_an_sdk_client_too(server, sdk_client):
    server.add(chat_reply("Here."))
    assert through(sdk_client("OpenAI", api_key=KEY), model="compatible:m").run("Hello") == "Here."


def test_another_vendors_client_is_refused():
    class Stranger:
        post = base_url = max_retries = None

    with pytest.raises(errors.ConfigurationError, match="Stranger"):
        through(Stranger())
