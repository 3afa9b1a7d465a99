import time

import pytest
from agentloop_anthropic.testing import messages_error, messages_reply
from scenes import add

from agentloop.testing import call


def markers(server):
    return [request.body.count(b"cache_control") for request in server.requests]


@pytest.fixture(autouse=True)
def obliging(server):
    server.default = messages_reply("Hello.")


def test_a_system_prompt_is_marked_from_its_second_use_and_a_lone_prompt_never(server, claude):
    agent = claude(system=lambda deps: f"You help {deps}.")
    for user in ("ada", "bob", "ada", "ada", "eve"):
        agent.run("Hi.", deps=user)
    assert markers(server) == [0, 0, 1, 1, 0]
    assert "cache_control" in server.requests[2].json["system"][0]


def test_a_retry_is_no_second_use(server, claude):
    server.add(messages_error("overloaded_error", status=529))
    claude(system="Be brief.").run("Hi.")
    assert markers(server) == [0, 0]


@pytest.mark.parametrize(("lifetime", "expected"), [({}, False), ({"ttl": "1h"}, True)])
def test_a_use_counts_for_as_long_as_its_entry_would_live(
    server, claude, monkeypatch, lifetime, expected
):
    agent = claude(system="Be brief.", extra_body={"cache_control": lifetime} if lifetime else {})
    agent.run("Hi.")
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 301)
    agent.run("Hi.")
    assert ("cache_control" in server.requests[1].json["system"][0]) == expected


def test_a_marker_on_a_repeated_system_prompt_can_be_turned_off_or_refused(server, claude):
    off, refused = claude(system="Be brief.", cache=False), claude(system="Be brief.")
    for agent in (off, off, refused):
        agent.run("Hi.")
    server.add(messages_error("invalid_request_error", "system.0.cache_control: No.", 400))
    refused.run("Hi.")
    assert markers(server) == [0, 0, 0, 1, 0]


def test_conversations_share_their_tools_without_a_system_prompt(server, claude):
    claude([add]).run("Hi.")
    assert "cache_control" in server.requests[0].json["tools"][-1]


def test_after_a_wide_turn_the_end_of_the_last_request_is_marked_too(server, claude):
    for width in (12, 12, 1):
        server.add(messages_reply(*[call("add", a=n, b=1) for n in range(width)]))
    claude([add], system="Be brief.").run("Hi.")
    marked = [
        [n for n, m in enumerate(request.json["messages"]) if "cache_control" in m["content"][-1]]
        for request in server.requests
    ]
    assert marked == [[], [0], [2], []]
    assert max(markers(server)) == 4
