"""A key shows up nowhere, and content shows up in no summary and in no log line of ours."""

import logging
from contextlib import suppress
from dataclasses import replace
from traceback import TracebackException
from urllib.parse import quote

import pytest
from scenes import Summaries

from agentloop import Agent, AgentLoopError, ModelOptions, ToolError, errors, hookimpl
from agentloop.testing import Recorder, Reply, altered, call

pytestmark = pytest.mark.lengthy

CONTENT = "confidential"


def told_in_full(error):
    """The traceback with its causes and locals, from the first frame that is not the test's."""
    trace = TracebackException.from_exception(error, capture_locals=True)
    trace.stack[:] = [frame for frame in trace.stack if frame.filename != __file__]
    return "".join(trace.format())


def echoes(key):
    failure = {"type": "error", "error": {"type": "api_error", "message": f"Bad key {key}."}}
    return [
        Reply(failure, 401, {"x-request-id": key, "request-id": key}),
        Reply(f"<html>/login?key={quote(key, safe='')}</html>", 403),
        Reply("x" * 990 + key, 500),
        Reply(failure),
        Reply.sse([failure]),
        Reply({"choices": key, "output": key, "content": key}),
        lambda sent: Reply("", 307, {"location": f"https://{sent.headers['host']}/?key={key}"}),
        Reply(chunks=[f"{key}\r\n\r\n".encode()], raw=True),
        Reply(raw=True, end="reset"),
    ]


def test_a_key_that_the_server_echoes_appears_nowhere(scene, mode, caplog):
    caplog.set_level(logging.DEBUG, "agentloop")
    agent, events = scene.agent(env={"LLM_MAX_ATTEMPTS": "2"}), []
    for reply in echoes(scene.key):
        scene.server.default = reply
        with pytest.raises(errors.ProviderError) as caught:
            mode.run(agent, events=events)
        error = caught.value
        assert "sk-can" not in told_in_full(error) + repr((vars(error), events)), reply
    holders = [agent, agent.client, *agent.client.members()]
    assert "sk-can" not in caplog.text + repr([vars(holder) for holder in holders])


def test_the_key_is_in_no_debug_log_of_any_library(each_transport, mode, caplog):
    caplog.set_level(logging.DEBUG)
    each_transport.failure(mode, Reply({"error": f"Bad key {each_transport.key}"}, 401))
    assert "sk-can" not in caplog.text


@pytest.mark.parametrize(
    "arguments",
    [
        {"deadline_seconds": 0.05},
        {"env": {"ALL_PROXY": "socks5://ann:sk-canary@127.0.0.1"}},
        {"model_options": ModelOptions(extra_headers={"x-key": "sk-canary\r\nx-other: 1"})},
    ],
    ids=["deadline", "bad proxy", "bad header"],
)
def test_a_run_that_ends_in_another_way_shows_no_key(each_api, mode, arguments):
    each_api.server.default = Reply(raw=True, end="hang")
    with pytest.raises(AgentLoopError) as caught:
        mode.run(each_api.agent(**arguments))
    assert "sk-can" not in told_in_full(caught.value)


def test_other_credentials_that_are_echoed_are_scrubbed_too(each_transport, mode):
    mine = {"x-api-key": "sk-canary-of-my-client"}
    extra = ModelOptions(extra_headers={"x-gateway": f"{each_transport.key}-sk-canary-suffix"})
    error = each_transport.failure(
        mode,
        lambda sent: Reply(f"You sent {sent.headers}", 400),
        model_options=extra,
        httpx_options={"headers": mine},
    )
    assert ("You sent" in str(error), "sk-can" in str(error)) == (True, False)


def test_content_is_in_no_summary_and_in_no_log_line_of_ours(each_api, mode, caplog):
    class Broken:
        @hookimpl
        def on_response(self, response):
            raise ValueError(response.text)

    def look_up(item: str, outcome: str) -> str:
        """Look something up."""
        if outcome != "fine":
            raise {"refuse": ToolError, "crash": ValueError}[outcome](item)
        return item

    caplog.set_level(logging.DEBUG, "agentloop")
    calls = [call("look_up", item=CONTENT, outcome=each) for each in ("fine", "refuse", "crash")]
    asks = each_api.reply(CONTENT, *calls, call("look_up", item=[CONTENT]), call(CONTENT))
    cut = altered(asks, lambda reply: replace(reply.in_pieces(reply.pieces()[:1]), end="close"))
    each_api.server.add(cut, asks, asks, asks, Reply({"error": f"Cannot read {CONTENT}"}, 400))
    agent = each_api.agent([look_up], system=CONTENT, hooks=[summaries := Summaries(), Broken()])
    with suppress(errors.BadRequestError):
        mode.run(agent, CONTENT)
    (summary,) = summaries
    assert (summary.status, len(each_api.server.requests)) == ("provider_error", 5)
    assert CONTENT not in summary.model_dump_json()
    assert caplog.records
    assert not any(CONTENT in record.getMessage() for record in caplog.records)


@pytest.mark.parametrize("name", ["key", "code", "sig"])
def test_a_key_in_the_urls_query_appears_nowhere(each_transport, mode, caplog, tmp_path, name):
    scene, key = each_transport, "sk-canary/in+query"
    # A user's own httpx client logs each URL, which is beyond our reach.
    caplog.set_level(logging.INFO, "httpcore")  # it logs the reply's headers, which echo the key
    caplog.set_level(logging.DEBUG, None if scene.transport == "own" else "agentloop")
    url = f"{scene.server.url}/v1?api-version=2026-01-01&{name}={quote(key, safe='')}"
    client = scene.agent(url=url, env={"LLM_MAX_ATTEMPTS": "2"}).client
    agent, events = Agent(client=Recorder(client, tmp_path / "tape.json")), []
    for reply in [*echoes(key), lambda sent: Reply(f"Cannot POST {sent.path}", 404)]:
        scene.server.default = reply
        with pytest.raises(errors.ProviderError) as caught:
            mode.run(agent, events=events)
        assert "sk-can" not in told_in_full(caught.value) + repr((vars(caught.value), events))
    assert f"api-version=2026-01-01&{name}=***" in str(caught.value)
    assert "sk-can" not in caplog.text + repr([vars(each) for each in client.members()])
    assert "sk-can" not in (tmp_path / "tape.json").read_text()
