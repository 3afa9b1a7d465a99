"""Replies that refuse, make no sense or break off."""

import time
from dataclasses import replace
from email.utils import formatdate

import pytest
from agentloop_prices import Prices

from agentloop import errors
from agentloop.events import DeltasDiscarded, TextDelta
from agentloop.provider import ModelRequest
from agentloop.testing import Reply, altered, call
from agentloop.transcript import Message
from agentloop.wire._failures import retry_after

QUOTA = {
    "type": "error",
    "error": {
        "type": "insufficient_quota",
        "message": "Spent.",
        "details": {"error_code": "enforced_spend_limit_reached"},
    },
}
OVERLOAD = {"type": "error", "error": {"type": "overloaded_error", "message": "Busy."}}


def raw(*chunks, **options):
    return Reply(chunks=chunks, raw=True, **options)


def first_half(**changes):
    def cut(reply):
        data = b"".join(reply.pieces())
        return reply.in_pieces([data[: len(data) // 2]], **changes)

    return cut


def test_spent_quota_is_not_retried(scene, mode):
    error = scene.failure(mode, Reply(QUOTA, 429))
    assert (type(error), len(scene.server.requests)) == (errors.InsufficientCredits, 1)


def test_retry_after_is_obeyed_in_each_form_and_a_long_one_fails_at_once(scene, mode):
    waits = {"retry-after-ms": "3"}, {"retry-after": formatdate(0)}, {"retry-after": "400000"}
    error = scene.failure(mode, *[Reply("", 429, w) for w in waits], env={"LLM_MAX_ATTEMPTS": "9"})
    assert [each.wait_seconds for each in error.attempt_log] == [0.003, 0, 0]
    assert (type(error), error.retry_after) == (errors.RateLimited, 400_000)


def test_a_date_in_retry_after_becomes_the_time_until_then():
    assert 900 < retry_after({"retry-after": formatdate(time.time() + 1000, usegmt=True)}) <= 1000


def test_a_wait_past_the_deadline_fails_at_once(each_api, mode):
    error = each_api.failure(mode, Reply("", 429, {"retry-after": "100"}), deadline_seconds=60)
    assert (type(error), len(each_api.server.requests)) == (errors.RateLimited, 1)


def test_each_broken_reply_is_a_typed_error_and_is_retried(scene, mode):
    good = scene.reply("All", " well.")
    head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n"
    faults = [
        (Reply("<html>Bad gateway</html>", 502), "status"),
        (Reply({"error": {"message": "Cut"}}, 500, end="reset"), None),
        (Reply("<html>Sign in</html>", headers={"content-type": "text/html"}), "body"),
        (Reply({}), "body"),
        (Reply({"choices": []}), "body"),
        (Reply(b"\xff\xfe{"), "body"),
        (Reply(status=204), "body"),
        (Reply("plain", headers={"content-encoding": "gzip"}), "body"),
        (altered(good, first_half()), "body"),
        (altered(good, first_half(end="close")), "read"),
        (altered(good, first_half(end="reset")), "read"),
        (Reply({"a": 1}, end="close"), "read"),
        (raw(), "read"),
        (raw(end="reset"), "read"),
        (raw(head), "read"),
        (raw(b"SSH-2.0-OpenSSH\r\n\r\n"), "read"),
        (raw(head, b"transfer-encoding: chunked\r\n\r\nzz\r\n"), "read"),
    ]
    agent, request = scene.agent(), ModelRequest(messages=(Message.from_prompt("Hello"),))
    for fault, phase in faults:
        scene.server.add(fault, good)
        response = mode.complete(agent.client, request)
        first, _ = response.attempt_log
        assert (response.text, first.ok, first.request_sent) == ("All well.", False, True)
        assert phase in (first.phase, None), fault


@pytest.mark.parametrize(
    ("failure", "kind", "attempts"),
    [(QUOTA, errors.InsufficientCredits, 1), (OVERLOAD, errors.ProviderUnavailable, 3)],
    ids=["quota", "overload"],
)
def test_an_error_inside_a_200_is_classified_by_its_code(each_api, mode, failure, kind, attempts):
    def fail_late(reply):
        if reply.chunks is None:
            return Reply(failure)
        return reply.in_pieces([*reply.pieces()[:1], *Reply.sse([failure]).pieces()])

    error = each_api.failure(mode, altered(each_api.reply("Hi"), fail_late))
    assert type(error) is kind
    assert [(each.status_code, each.request_sent) for each in error.attempt_log] == [
        (200, True)
    ] * attempts


def test_half_a_call_is_discarded_and_the_whole_one_runs_once(scene, mode):
    ran, events = [], []

    def delete_files(pattern: str) -> str:
        """Delete files."""
        ran.append(pattern)
        return "Deleted."

    def drop_in_the_call(reply):
        data = b"".join(reply.pieces())
        return reply.in_pieces([data[: data.index(b"*.tmp") + 3]], end="close")

    asks = scene.reply("Tidying.", call("delete_files", pattern="*.tmp"))
    scene.server.add(altered(asks, drop_in_the_call), asks, scene.reply("Done."))
    mode.run(scene.agent([delete_files]), events=events)
    assert ran == ["*.tmp"]
    shown = [event for event in events if isinstance(event, TextDelta | DeltasDiscarded)]
    whole = [TextDelta("Tidying."), DeltasDiscarded(), TextDelta("Tidying."), TextDelta("Done.")]
    assert shown == (whole if mode.streamed else [])


def test_odd_but_legal_framing_gives_the_exact_text(scene, mode):
    text = "a\u2028b\u2029c\u0085d\U0001f375"

    def line_ends(end):
        return lambda reply: reply.in_pieces([p.replace(b"\n", end) for p in reply.pieces()])

    def bytewise(reply):
        return reply.in_pieces([bytes([byte]) for byte in b"".join(reply.pieces())])

    def until_close(reply):
        kind = reply.in_pieces([]).headers["content-type"].upper()
        head = f"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.0 200 OK\r\nContent-Type: {kind}\r\n\r\n"
        return raw(head.encode(), *reply.pieces())

    def untyped(reply):
        return replace(reply.in_pieces(reply.pieces()), headers={})

    agent = scene.agent(env={"LLM_MAX_ATTEMPTS": "1"})
    for change in (line_ends(b"\r\n"), line_ends(b"\r"), bytewise, until_close, untyped):
        scene.server.add(altered(scene.reply(text), change))
        assert mode.run(agent).text == text


def test_cached_tokens_cost_the_same_however_an_api_counts_them(each_api, mode):
    usage = {
        "chat": {"prompt_tokens": 1000, "prompt_tokens_details": {"cached_tokens": 900}},
        "responses": {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 900}},
        "messages": {"input_tokens": 100, "cache_read_input_tokens": 900, "output_tokens": 0},
        "gemini": {"promptTokenCount": 1000, "cachedContentTokenCount": 900},
    }
    prices = Prices({each_api.provider: {"input_mtok": 10, "output_mtok": 0, "cache_read_mtok": 1}})
    each_api.server.add(each_api.reply("Hi", usage=usage[each_api.api]))
    summary = mode.run(each_api.agent(hooks=[prices])).summary
    assert (summary.cache_hit_rate, summary.estimated_cost_usd) == pytest.approx((0.9, 0.0019))
