import subprocess
import sys
from datetime import UTC, datetime

import pytest
from agentloop_prices import Price, Prices
from genai_prices import Usage as ListedUsage
from genai_prices import calc_price
from scenes import add, reply

from agentloop import Agent, SpendLimit
from agentloop.errors import ConfigurationError, LoopBudgetExceeded
from agentloop.provider import Usage
from agentloop.testing import FakeClient, call

CACHED = {"output_tokens": 50, "cache_read_tokens": 700, "cache_write_tokens": 200}
EXCLUSIVE = Usage(input_tokens=100, **CACHED)
INCLUSIVE = Usage(input_tokens=1000, input_includes_cached=True, **CACHED)
SONNET = "anthropic", "claude-sonnet-5-6"


@pytest.mark.parametrize("usage", [EXCLUSIVE, INCLUSIVE])
def test_both_cache_conventions_cost_the_same(usage):
    rates = calc_price(ListedUsage(), SONNET[1], provider_id=SONNET[0]).model_price
    expected = 100 * rates.input_mtok + 50 * rates.output_mtok
    expected += 700 * rates.cache_read_mtok + 200 * rates.cache_write_mtok
    assert Prices().estimate_cost(*SONNET, usage) == pytest.approx(float(expected) / 1e6)
    own = Price(input_mtok=1, output_mtok=10, cache_read_mtok=0, cache_write_mtok=2)
    assert Prices({":".join(SONNET): own}).estimate_cost(*SONNET, usage) == pytest.approx(0.001)


def test_a_generated_image_costs_more_than_text():
    usage = Usage(output_tokens=1300, output_image_tokens=1000, reasoning_tokens=200)
    estimate = Prices().estimate_cost("gemini", "gemini-2.5-flash-image", usage)
    assert estimate == pytest.approx((1000 * 30 + 300 * 2.5) / 1e6)


@pytest.mark.parametrize("provider", ["openai", "anthropic", "gemini"])
def test_each_default_model_has_a_price(provider):
    with Agent.from_env({f"{provider.upper()}_API_KEY": "unused"}) as agent:
        assert Prices().estimate_cost(provider, agent.client.model, INCLUSIVE) > 0


@pytest.mark.parametrize(
    ("provider", "model"),
    [
        *((name, "gpt-6.2-sol") for name in ("compatible", "vllm", "local", "my-openai-proxy")),
        ("litellm", "openai/gpt-6.2-sol"),
        ("openai", "gpt-oss-120b"),
        ("openai", "no-such-model"),
        ("openai", "whisper-1"),
        ("", ""),
    ],
)
def test_an_unknown_price_is_none(provider, model):
    assert Prices().estimate_cost(provider, model, INCLUSIVE) is None


def test_a_model_deployed_on_modal_is_not_priced_as_modals_shared_one():
    from genai_prices.data import providers

    model = next(each for each in providers if each.id == "modal").models[0].id
    assert calc_price(ListedUsage(input_tokens=1), model, provider_id="modal").total_price > 0
    assert Prices().estimate_cost("modal", model, INCLUSIVE) is None


def cost(provider, model, **usage):
    return Prices().estimate_cost(provider, model, Usage(**{"input_tokens": 100_000, **usage}))


def listed(seller, model, context=None, **usage):
    counts = ListedUsage(**{"input_tokens": 100_000, **usage})
    return float(calc_price(counts, model, provider_id=seller, price_context=context).total_price)


@pytest.mark.parametrize(
    ("seller", "model", "reported", "context", "counts"),
    [
        (*SONNET, {"web_searches": 5}, None, {"web_searches": 5}),
        (
            *SONNET,
            {"cache_write_tokens": 900, "cache_write_1h_tokens": 800},
            None,
            {"input_tokens": 100_900, "cache_write_tokens": 900, "cache_write_1h_tokens": 800},
        ),
        (*SONNET, {"service_tier": "batch"}, {"processing": "batch"}, {}),
        ("anthropic", "claude-opus-5-6", {"speed": "fast"}, {"speed": "fast"}, {}),
        ("openai", "gpt-6.2-sol", {"service_tier": "priority"}, {"service_tier": "priority"}, {}),
        ("openai", "gpt-6.2-sol", {"file_searches": 3}, None, {"storage_searches": 3}),
        ("openai", "gpt-audio", {"input_audio_tokens": 9}, None, {"input_audio_tokens": 9}),
    ],
)
def test_all_that_a_reply_reports_is_priced(seller, model, reported, context, counts):
    assert cost(seller, model, **reported) == pytest.approx(
        listed(seller, model, context, **counts)
    )
    assert cost(seller, model, **reported) != cost(seller, model)


@pytest.mark.parametrize(
    ("provider", "model", "host", "seller"),
    [
        ("anthropic", "us.anthropic.claude-sonnet-5-6", None, "aws"),
        ("bedrock", "global.anthropic.claude-sonnet-5-6", None, "aws"),
        ("gemini", "gemini-2.5-flash", None, "google"),
        (*SONNET, "bedrock-runtime.us-east-1.amazonaws.com", "aws"),
        (*SONNET, "bedrock-mantle.us-east-1.api.aws", "aws"),
        (*SONNET, "aiplatform.googleapis.com", "google"),
        (*SONNET, "claude.googleapis.com", "anthropic"),
        (*SONNET, "mine.services.ai.azure.com", "azure"),
        ("openai", "openai/gpt-oss-120b", "api.groq.com", "groq"),
        ("compatible", "deepseek-chat", "api.deepseek.com", "deepseek"),
        ("anthropic", "kimi-k2.5", "api.moonshot.ai", "moonshotai"),
    ],
)
def test_the_price_is_that_of_whoever_answered(provider, model, host, seller):
    assert cost(provider, model, host=host) == pytest.approx(listed(seller, model))


@pytest.mark.parametrize("host", ["llm.example.com", "api.openai.com.example.net", "a.modal.run"])
def test_a_strangers_host_has_only_your_own_price(host):
    assert cost("openai", "gpt-6.2-sol", host=host) is None
    prices = Prices({"openai": Price(input_mtok=1, output_mtok=1)})
    assert prices.estimate_cost("openai", "any", Usage(input_tokens=10**6, host=host)) == 1


@pytest.mark.parametrize(
    ("model", "where", "factor"),
    [
        (SONNET[1], {"region": "us"}, 1.1),
        (SONNET[1], {"region": "global"}, 1),
        ("claude-haiku-4-5", {"host": "us-east5-aiplatform.googleapis.com"}, 1.1),
        ("claude-opus-4-1", {"host": "us-east5-aiplatform.googleapis.com"}, 1),
    ],
)
def test_claude_costs_more_in_one_region(model, where, factor):
    assert cost("anthropic", model, **where) == pytest.approx(factor * cost("anthropic", model))


@pytest.mark.parametrize("count", [-5, 70, 10**6])
def test_no_listed_model_fails_on_counts_that_contradict_each_other(count):
    from genai_prices.data import providers

    parts = (
        "cache_read",
        "cache_write_1h",
        "reasoning",
        "input_audio",
        "output_audio",
        "output_image",
    )
    usage = {f"{part}_tokens": count for part in parts} | {"web_searches": count}
    # One model for each combination of rates.
    shapes = {
        frozenset(vars(model.get_prices(datetime.now(UTC)))): (seller.id, model.id)
        for seller in providers
        for model in seller.models
    }
    costs = [cost(*names, output_tokens=100, **usage) for names in shapes.values()]
    assert min(each for each in costs if each is not None) >= 0


def test_your_own_price_covers_searches_and_one_hour_writes():
    rates = {"input_mtok": 1, "output_mtok": 1, "cache_write_1h_mtok": 3, "web_searches_kcount": 5}
    usage = Usage(cache_write_tokens=3000, cache_write_1h_tokens=2000, web_searches=2)
    assert Prices({"vllm": rates}).estimate_cost("vllm", "m", usage) == pytest.approx(0.017)


def test_a_models_own_price_comes_before_its_providers():
    prices = Prices(
        {
            "compatible": Price(input_mtok=0, output_mtok=0),
            "Compatible: qwen3:8b": {"input_mtok": 1, "output_mtok": 2},
        }
    )
    assert prices.estimate_cost("compatible", "qwen3:8b", EXCLUSIVE) == pytest.approx(0.0011)
    assert prices.estimate_cost("compatible", "other", EXCLUSIVE) == 0
    assert prices.estimate_cost("vllm", "qwen3:8b", EXCLUSIVE) is None


def test_more_cached_tokens_than_input_is_still_priced():
    usage = Usage(input_tokens=10, input_includes_cached=True, **CACHED)
    assert Prices().estimate_cost(*SONNET, usage) > 0


@pytest.mark.parametrize("output", [{}, {"output_mtok": -1}, {"output_mtok": float("nan")}])
def test_a_bad_price_is_refused_by_name(output):
    with pytest.raises(ConfigurationError, match="'vllm:m': output_mtok"):
        Prices({"vllm:m": {"input_mtok": 1, **output}})


def test_a_dollar_limit_ends_the_run(mode):
    origin = dict(zip(("provider", "model"), SONNET, strict=True))
    replies = [reply(call("add", a=1, b=n), usage=EXCLUSIVE, **origin) for n in range(9)]
    client = FakeClient(*replies, name=SONNET[0], model=SONNET[1])
    each = Prices().estimate_cost(*SONNET, EXCLUSIVE)
    agent = Agent([add], client=client, spend_limit=SpendLimit(usd=2.5 * each), hooks=["prices"])
    with pytest.raises(LoopBudgetExceeded) as caught:
        mode.run(agent)
    summary = caught.value.summary
    assert (summary.status, len(client.requests)) == ("spend_limit", 3)
    assert summary.estimated_cost_usd == summary.spent.usd == pytest.approx(3 * each)
    assert summary.usage.cost_usd is None


def test_a_dollar_limit_without_a_price_sends_nothing(mode):
    client = FakeClient("Hi", name="vllm", model=SONNET[1])
    with pytest.raises(ConfigurationError, match="price of vllm:"):
        mode.run(Agent(client=client, spend_limit=SpendLimit(usd=1), hooks=["prices"]))
    assert not client.requests


def test_the_list_loads_on_first_use_and_without_a_network():
    program = """
import sys
def forbid(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo")
sys.addaudithook(forbid)
from agentloop.provider import Usage
from agentloop_prices import Prices
assert "genai_prices" not in sys.modules
assert Prices().estimate_cost("openai", "gpt-6.2-sol", Usage(input_tokens=1)) > 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)
