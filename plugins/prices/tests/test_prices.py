import subprocess
import sys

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


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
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
