"""Batches through the real SDK clients, on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import httpx2
import openai
import pytest
from agentloop_batch import Batched
from agentloop_batch.anthropic_api import AnthropicBatches
from agentloop_batch.openai_api import OpenAIBatches
from agentloop_batch.testing import FakeBatch
from agentloop_openai.testing import error_reply
from agentloop_prices import Price, Prices

from agentloop import (
    Agent,
    Fallback,
    Limiter,
    ModelOptions,
    Settings,
    SpendLimit,
    build_client,
    events,
)
from agentloop.errors import (
    AuthError,
    BadRequestError,
    ConfigurationError,
    ContextLengthExceeded,
    ProviderError,
    ProviderUnavailable,
    RateLimited,
)
from agentloop.provider import ModelRequest
from agentloop.testing import FakeClient, Reply, ScriptedServer
from agentloop.transcript import Message

PROMPTS = ["a", "b\u2028b", "c"]
ANSWERS = [prompt.upper() for prompt in PROMPTS]


def measure(text: str) -> int:
    return len(text)


def test_tool_loops_go_round_by_round(provider):
    agent = Agent([measure], client=provider.client(max_items=3, gather_seconds=60))
    results = provider.run_all(agent, PROMPTS)
    assert [result.text for result in results] == ANSWERS
    assert provider.prompts() == [PROMPTS, PROMPTS]
    assert [result.summary.usage.total_tokens for result in results] == [30] * 3
    assert not any(result.transcript.notes for result in results)
    assert {each.headers["authorization"] for each in provider.server.requests} == {
        f"Bearer {provider.key}"
    }


def test_every_mode_and_a_bare_call(claude, mode):
    seen, client = [], claude.client()
    # The codec would stream a reply that may be this long.
    assert mode.run(Agent(client=client, max_tokens=60_000), "a", events=seen).text == "A"
    assert (events.TextDelta("A") in seen) == mode.streamed
    assert mode.complete(client, ModelRequest(messages=[Message.from_prompt("b")])).text == "B"
    sent = [each.json for batch in claude.apis.batches for each in batch.requests.values()]
    assert ["stream" in body for body in sent] == [False, False]


def test_threads_share_a_batch(gpt):
    agent = Agent(client=gpt.client(max_items=3, gather_seconds=60))
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(agent.run, PROMPTS)) == ANSWERS
    assert gpt.prompts() == [PROMPTS]


def test_only_what_failed_or_expired_is_sent_again(provider):
    provider.failures = {
        "down": [provider.error(500)],
        "late": ["expired"],
        "bad": [provider.error(400, f"Not with {provider.key}.")],
        "stopped": ["cancelled"],
    }
    agent = Agent(client=provider.client())
    fine, down, late, bad, stopped = provider.run_all(agent, ["fine", *provider.failures])
    assert [(each.text, len(each.summary.failed_attempts)) for each in (fine, down, late)] == [
        ("FINE", 0),
        ("DOWN", 1),
        ("LATE", 1),
    ]
    assert (type(bad), type(stopped)) == (BadRequestError, ProviderError)
    assert "Not with ***" in str(bad)
    assert bad.transcript.notes == stopped.transcript.notes == {}
    sent = sorted(prompt for batch in provider.prompts() for prompt in batch)
    assert sent == ["bad", "down", "down", "fine", "late", "late", "stopped"]


def test_the_codec_learns_from_a_refused_item(gpt):
    message = "Unsupported parameter: 'parallel_tool_calls' is not supported with this model."
    refusal = error_reply(400, message, code="unsupported_parameter", param="parallel_tool_calls")
    gpt.failures = {"a": [refusal]}
    options = ModelOptions(parallel_tool_calls=True)
    with pytest.warns(UserWarning, match="parallel_tool_calls"):
        assert Agent([measure], client=gpt.client(), model_options=options).run("a") == "A"
    sent = [each.json for batch in gpt.apis.batches for each in batch.requests.values()]
    assert ["parallel_tool_calls" in body for body in sent] == [True, False, False]


def test_a_batch_keeps_to_its_limits(provider, monkeypatch):
    provider.run_all(Agent(client=provider.client(max_items=2)), list("abcde"))
    assert max(map(len, provider.prompts())) == 2
    provider.apis.batches.clear()
    provider.server.requests.clear()
    prompts = [letter * 4000 for letter in "abcde"] + ["f" * 10_000]
    for api in (AnthropicBatches, OpenAIBatches):
        monkeypatch.setattr(api, "max_bytes", 10_000)
    *fitting, large = provider.run_all(Agent(client=provider.client()), prompts)
    assert [result.text for result in fitting] == [prompt.upper() for prompt in prompts[:-1]]
    assert max(len(each.body) for each in provider.server.requests) <= 10_000
    assert isinstance(large, ContextLengthExceeded)


def test_a_limiter_holds_no_item_back(claude):
    client = Limiter(concurrent=1).wrap(claude.client(gather_seconds=60, max_items=3))
    claude.run_all(Agent(client=client), "abc")
    assert claude.prompts() == [["a", "b", "c"]]


def test_calls_with_other_headers_get_another_batch(claude):
    agent = Agent(client=claude.client())
    beta = agent.replace(model_options=ModelOptions(extra_headers={"anthropic-beta": "new"}))
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(Agent.run, [agent, beta], "ab"))
    sent = [each for batch in claude.apis.batches for each in batch.requests.values()]
    betas = {claude.prompt_of(each): each.headers.get("anthropic-beta", "") for each in sent}
    assert ("new" in betas["a"], "new" in betas["b"]) == (False, True)


@pytest.mark.parametrize(
    ("error", "outcomes"),
    [
        ({"code": "invalid_request", "line": 1}, [BadRequestError, "B"]),
        ({"code": "invalid_request"}, [BadRequestError, BadRequestError]),
        ({"code": "token_limit_exceeded"}, [RateLimited, RateLimited]),
    ],
)
def test_a_batch_that_fails_its_validation(gpt, error, outcomes):
    def create(request):
        reply, first = gpt.apis(request), gpt.apis.batches[0]
        first.replies = {}
        first.fields |= {"status": "failed", "errors": {"data": [{"message": "No.", **error}]}}
        return reply

    gpt.on_creation(create)
    agent = Agent(client=gpt.client(max_items=2, gather_seconds=2), deadline_seconds=60)
    results = gpt.run_all(agent, ["a", "b"])
    assert [getattr(each, "text", type(each)) for each in results] == outcomes


@pytest.mark.parametrize("exists", [True, False])
@pytest.mark.parametrize("fault", [Reply({}, 500), Reply({}, end="reset")], ids=["500", "reset"])
def test_a_submission_of_unknown_outcome_is_looked_for_before_it_is_repeated(
    provider, exists, fault
):
    def create(request):
        provider.server.default = provider.apis
        if exists:
            provider.apis(request)
        return fault

    provider.on_creation(create)
    assert Agent(client=provider.client()).run("a") == "A"
    assert provider.prompts() == [["a"]]


def test_a_batch_is_found_beyond_the_first_page_of_the_list(provider):
    def create(request):
        batches = provider.apis.batches
        provider.apis(request)
        batches += [FakeBatch(f"batch_{number}", {}) for number in range(1, 150)]
        return Reply({}, 500)

    provider.on_creation(create)
    assert Agent(client=provider.client()).run("a") == "A"
    assert len(provider.apis.batches) == 150


def test_polling_outlasts_an_outage(provider):
    def create(request):
        provider.server.add(*[Reply({}, 503), Reply({}, end="reset")] * 4)
        return provider.apis(request)

    provider.on_creation(create)
    assert Agent(client=provider.client()).run_result("a").summary.failed_attempts == ()


def test_a_refused_key_or_a_dead_server_fails_at_once(provider):
    provider.server.default = Reply({"error": {"message": f"Bad key {provider.key}"}}, 401)
    with pytest.raises(AuthError, match=r"Bad key \*\*\*. Check") as refused:
        Agent(client=provider.client()).run("a")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        provider.env[f"{provider.name.upper()}_BASE_URL"] = url
        with pytest.raises(ProviderUnavailable, match="ConnectError") as dead:
            Agent(client=provider.client()).run("a")
    assert refused.value.transcript.notes == dead.value.transcript.notes == {}


def test_the_users_own_client_is_used_and_left_open(provider):
    url, headers = provider.server.url, {"x-mine": "yes"}
    if provider.name == "openai":
        sdk = openai.OpenAI(api_key="mine", base_url=f"{url}/v1", default_headers=headers)
    else:
        sdk = anthropic.Anthropic(api_key="mine", base_url=url, default_headers=headers)
    with sdk, httpx2.Client(headers=headers) as plain:
        for own in (sdk, plain, sdk, plain):
            assert Agent(client=provider.client(own)).run("a") == "A"
    assert all("x-mine" in each.headers for each in provider.server.requests)


def test_the_sdk_adds_no_account_from_the_process(provider, monkeypatch):
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "someone-else")
    provider.env["OPENAI_PROJECT_ID"] = "ours"
    Agent(client=provider.client()).run("a")
    assert "someone-else" not in repr(provider.server.requests)
    projects = {each.headers.get("openai-project") for each in provider.server.requests}
    assert projects == {"ours" if provider.name == "openai" else None}


def test_prices_and_limits_know_the_discount(provider):
    own = Prices({provider.name: Price(input_mtok=2, output_mtok=4)})
    batched = provider.client()
    for prices in (Prices(), own):
        provider.server.add(provider.answer)
        agent = Agent(client=batched.clients[0], hooks=[prices], spend_limit=SpendLimit(usd=1))
        full = agent.run_result("a").summary.spent.usd
        half = agent.replace(client=batched).run_result("a").summary.spent.usd
        assert half == pytest.approx(full / 2)


def test_progress(provider):
    seen = []
    client = provider.client(max_items=3, gather_seconds=60, on_progress=seen.append)
    provider.run_all(Agent(client=client), PROMPTS)
    assert seen[-1][:4] == ("batch_0", True, 3, 3)


def test_an_agent_has_no_deadline_unless_it_is_given_one(claude):
    batched, plain = claude.client(), FakeClient()
    assert Agent(client=Fallback(batched, plain)).deadline_seconds is None
    assert Agent(client=plain).replace(client=batched).deadline_seconds is None
    assert Agent(client=batched).replace(client=plain).deadline_seconds == 600
    assert Agent(client=plain, deadline_seconds=600).replace(client=batched).deadline_seconds == 600


def test_what_cannot_be_batched_is_refused(claude):
    inner, url = build_client(Settings.from_env(claude.env)), claude.server.url
    cloud = anthropic.AnthropicBedrock(
        aws_access_key="fake", aws_secret_key="fake", aws_region="us-east-1", base_url=url
    )
    for message, make in {
        "no batch API": lambda: Batched(FakeClient()),
        "one provider": lambda: Batched(Fallback(inner, inner)),
        "poll_seconds": lambda: Batched(inner, poll_seconds=0),
        "sync client": lambda: claude.client(anthropic.AsyncAnthropic(api_key="k", base_url=url)),
        "httpx2": lambda: claude.client(httpx.Client()),
        "AnthropicBedrock has no": lambda: claude.client(cloud),
    }.items():
        with pytest.raises(ConfigurationError, match=message):
            make()


@pytest.mark.parametrize("method", ["POST", "GET"])
def test_no_key_follows_a_redirect(provider, method):
    url = provider.server.url
    if provider.name == "openai":
        sdk = openai.AzureOpenAI(api_key="mine", api_version="1", base_url=f"{url}/v1")
    else:
        sdk = anthropic.Anthropic(api_key="mine", base_url=url)
    with sdk, ScriptedServer() as other:
        moved = Reply(status=307, headers={"location": other.url})
        provider.server.default = lambda r: moved if r.method == method else provider.apis(r)
        for own in (None, sdk):
            with pytest.raises(ProviderError, match="redirected"):
                Agent(client=provider.client(own), deadline_seconds=5).run("a")
    assert not other.requests
