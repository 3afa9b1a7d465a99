"""Variables as people really type them, and the choice of a provider."""

import traceback

import pytest
from agentloop_openai.testing import chat_reply
from scenes import chat_env

from agentloop import Agent, Settings, build_client, tool
from agentloop.errors import ConfigurationError
from agentloop.testing import FakeClient

KEY = "sk-canary-0123456789"


def build(env, **options):
    with build_client(Settings.from_env(env, **options)) as client:
        return client.name, client.model


@pytest.mark.parametrize(
    "form", ["{}", " {} ", "{}\r\n", '"{}"', "'{}'", "\ufeff{}", "\u201c{}\u201d"]
)
def test_padding_and_quotes_change_nothing(server, form):
    env = chat_env(server, COMPATIBLE_API_KEY=KEY, LLM_MAX_ATTEMPTS="2", LLM_TIMEOUT_SECONDS="9.5")
    env = {name: form.format(value) for name, value in env.items()}
    server.add(chat_reply("Hi."))
    with Agent.from_env(env) as agent:
        assert agent.run("Hello") == "Hi."
    [sent], settings = server.requests, Settings.from_env(env)
    assert (sent.headers["authorization"], sent.json["model"]) == (f"Bearer {KEY}", "scripted")
    assert (settings.max_attempts, settings.timeout_seconds) == (2, 9.5)


@pytest.mark.parametrize("tail", ["/v1", "/v1/", "/v1/chat/completions"])
def test_a_base_url_may_end_in_a_slash_or_the_full_path(server, tail):
    server.add(chat_reply("Hi."))
    with Agent.from_env(chat_env(server, COMPATIBLE_BASE_URL=f"{server.url}{tail}?v=1")) as agent:
        agent.run("Hello")
    assert server.requests[0].path == "/v1/chat/completions?v=1"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("LLM_MAX_ATTEMPTS", "0"),
        ("LLM_MAX_ATTEMPTS", "2.5"),
        ("LLM_TIMEOUT_SECONDS", "ten"),
        ("LLM_TIMEOUT_SECONDS", "nan"),
        ("COMPATIBLE_BASE_URL", "127.0.0.1:8000/v1"),
        ("COMPATIBLE_BASE_URL", "http://127.0.0.1:port"),
        ("COMPATIBLE_BASE_URL", f"http://me:{KEY}@127.0.0.1"),
        ("COMPATIBLE_BASE_URL", " "),
        ("COMPATIBLE_MODEL", '""'),
        ("COMPATIBLE_API_KEY", f"{KEY}\nx-injected: 1"),
    ],
    ids=lambda value: value.replace(KEY, "KEY"),
)
def test_a_bad_value_is_an_error_that_names_its_variable_and_shows_no_key(server, name, value):
    with pytest.raises(ConfigurationError, match=name) as caught:
        Agent.from_env(chat_env(server, **{"COMPATIBLE_API_KEY": KEY, name: value}))
    frames = caught.tb.tb_next
    report = traceback.TracebackException(caught.type, caught.value, frames, capture_locals=True)
    assert KEY not in "".join(report.format())


def test_the_model_argument_outranks_the_variables_and_may_hold_colons(server):
    env = chat_env(server, LLM_PROVIDER="nonesuch")
    assert build(env, model="Compatible:llama3:8b") == ("compatible", "llama3:8b")
    assert build(env, model="compatible") == ("compatible", "scripted")


def test_the_one_provider_with_a_key_is_chosen():
    env = {
        "OPENAI_API_KEY": KEY,
        "OPENAI_MODEL": "m",
        "ANTHROPIC_API_KEY": "",
        "LOCAL_API_KEY": KEY,
    }
    assert build(env) == ("openai", "m")
    with pytest.raises(ConfigurationError, match=r"compatible and openai\. Set LLM_PROVIDER"):
        build(env | {"COMPATIBLE_API_KEY": KEY})


def test_only_the_given_mapping_is_read(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with pytest.raises(
        ConfigurationError, match=r"_API_KEY, or set LLM_PROVIDER to one of: .*openai"
    ):
        build({})
    with pytest.raises(ConfigurationError, match="Set OPENAI_API_KEY"):
        build({"LLM_PROVIDER": "openai"})


def test_an_unknown_provider_lists_the_installed_ones():
    with pytest.raises(ConfigurationError, match=r"'gpt-6'.*installed: .*openai.*pip install"):
        build({}, model="gpt-6")


def test_an_agent_closes_only_a_client_that_it_made():
    client = FakeClient()
    client.close = lambda: pytest.fail("closed")
    with Agent(client=client) as agent:
        assert agent.client.name == "fake"


@pytest.mark.parametrize("limit", ["max_tokens", "max_iterations", "deadline_seconds"])
@pytest.mark.parametrize("value", [0, -1, "5", float("nan")])
def test_a_limit_must_be_a_positive_number(limit, value):
    with pytest.raises(ConfigurationError, match=limit):
        Agent(client=FakeClient(), **{limit: value})


@pytest.mark.parametrize(
    "given", [{"spend_limit": 5.0}, {"store": "a.db"}, {"model_options": {"temperature": 1}}]
)
def test_an_argument_of_the_wrong_type_is_named(given):
    with pytest.raises(ConfigurationError, match=f"{next(iter(given))} must be a "):
        Agent(client=FakeClient(), **given)
    with pytest.raises(ConfigurationError, match="conversation_id must be a str"):
        Agent(client=FakeClient()).run("Go", conversation_id=7)


def test_other_first_mistakes_say_what_is_wrong():
    agent = Agent(client=FakeClient())
    for mistake, message in [
        (lambda: Agent.from_env([print]), "env must be a Mapping"),
        (lambda: build_client("openai"), "must be a Settings"),
        (lambda: Agent.from_env({}, model="gpt-6"), "PROVIDER:MODEL"),
        (lambda: agent.converse('{"messages": []}'), "must be a Transcript"),
        (lambda: agent.run("Go", system="Be brief."), "not system"),
        (lambda: tool(print, needs_approval=bool), "before_tool"),
    ]:
        with pytest.raises((ConfigurationError, TypeError), match=message):
            mistake()
