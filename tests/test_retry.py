"""The retry layer and the fallback client, with a clock that skips ahead instead of waiting."""

import pytest
from scenes import reply

from agentloop import Agent, Fallback, HostedTool, SummaryOptions
from agentloop.errors import (
    AuthError,
    ConfigurationError,
    InsufficientCredits,
    ProviderUnavailable,
    RateLimited,
)
from agentloop.provider import ModelRequest
from agentloop.retry import Retrying
from agentloop.testing import FakeClient

REQUEST = ModelRequest(messages=())


def test_waits_double_from_a_second_with_jitter(mode, skipping_clock):
    client = Retrying(FakeClient(*[ProviderUnavailable("Down.") for _ in range(3)], "Up."), 4)
    response = mode.complete(client, REQUEST)
    waits = [record.wait_seconds for record in response.attempt_log]
    assert all(0.75 * most <= wait <= most for wait, most in zip(waits, (1, 2, 4, 0), strict=True))
    assert (
        response.retry_wait_seconds == sum(waits) == pytest.approx(skipping_clock.skipped, abs=0.5)
    )


@pytest.mark.parametrize(("asked", "requests"), [(120, 2), (121, 1)])
def test_retry_after_is_obeyed_up_to_two_minutes(mode, skipping_clock, asked, requests):
    fake = FakeClient(RateLimited("Wait.", retry_after=asked), AuthError("No."))
    with pytest.raises((RateLimited, AuthError)) as caught:
        mode.complete(Retrying(fake), REQUEST)
    assert len(fake.requests) == len(caught.value.attempt_log) == requests
    assert caught.value.attempt_log[0].wait_seconds == (120 if requests == 2 else 0)


def test_a_starting_server_is_waited_for_beyond_the_attempt_limit(mode, skipping_clock):
    def cold():
        error = ProviderUnavailable("Starting.")
        error.patience_seconds = 200
        return error

    assert (
        mode.complete(Retrying(FakeClient(*[cold() for _ in range(8)], "Warm.")), REQUEST).attempts
        == 9
    )
    with pytest.raises(ProviderUnavailable):
        mode.complete(Retrying(FakeClient(*[cold() for _ in range(30)], "Late.")), REQUEST)


def test_fallback_keeps_one_log_across_providers(mode, skipping_clock):
    first = FakeClient(RateLimited("1"), RateLimited("2"), name="first")
    second = FakeClient(ProviderUnavailable("3"), "From the second.", name="second")
    client = Fallback(Retrying(first, 2), Retrying(second, 2))
    result = mode.run(Agent(client=client, summary_options=SummaryOptions(timeline=True)))
    log = result.summary.timeline[0].attempt_log
    assert [(record.attempt, record.error_type) for record in log] == [
        (1, "RateLimited"),
        (2, "RateLimited"),
        (3, "ProviderUnavailable"),
        (4, None),
    ]
    assert (result.text, result.summary.provider_retries) == ("From the second.", 3)


def test_fallback_starts_from_the_first_again_and_raises_the_last_error(mode, caplog):
    first = FakeClient(InsufficientCredits("Spent."), reply("Back."), AuthError("First."))
    client = Fallback(first, FakeClient("Standing in.", AuthError("Last.")))
    assert [mode.complete(client, REQUEST).text for _ in range(2)] == ["Standing in.", "Back."]
    with pytest.raises(AuthError, match="Last") as caught:
        mode.complete(client, REQUEST)
    assert len(caught.value.attempt_log) == 2
    assert caplog.messages[0] == "fake failed with InsufficientCredits: trying fake."


def test_fallback_refuses_a_hosted_tool_that_one_provider_lacks():
    client = Fallback(FakeClient(hosted_tools=["web_search"]), FakeClient(name="plain"))
    with pytest.raises(ConfigurationError, match="plain cannot run the hosted tool web_search"):
        Agent([HostedTool(kind="web_search")], client=client)
