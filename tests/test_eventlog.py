import json
import logging
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from scenes import add, reply

from agentloop import Agent, SummaryOptions, ToolError, hookimpl
from agentloop.errors import AuthError, ConfigurationError, RateLimited
from agentloop.eventlog import JsonLinesLog, LoggingLog
from agentloop.hooks import WATCHERS, register
from agentloop.provider import Usage
from agentloop.retry import Retrying
from agentloop.testing import FakeClient, call
from agentloop.transcript import ImagePart, ThinkingPart


@pytest.fixture
def path(tmp_path):
    return tmp_path / "events.jsonl"


def records(path):
    return [json.loads(line) for line in path.read_text(encoding="ascii").splitlines()]


def run_with_canaries(mode, hook):
    """A run that has the word "canary" wherever content can be."""

    def echo(text: str) -> list:
        return [text, ImagePart(data="canary==", media_type="image/png", name="canary")]

    def fail() -> None:
        raise ToolError("canary failure")

    calls = call("echo", text="canary argument"), call("fail"), call("canary_invented")
    first = reply(ThinkingPart(text="canary thought"), "canary reply", *calls)
    script = FakeClient(RateLimited("canary retry"), first, AuthError("canary error"))
    agent = Agent([echo, fail], client=Retrying(script, 2, 0), system="canary system", hooks=[hook])
    with pytest.raises(AuthError):
        mode.run(agent, "canary prompt")


def test_every_watching_hook_is_logged():
    assert set(register([LoggingLog()])) == set(WATCHERS.values())


def test_failed_attempts_are_logged_with_their_usage_and_cost(mode, path):
    class FlatPrice:
        @hookimpl
        def estimate_cost(self):
            return 0.5

    slow, refused = RateLimited("Slow"), AuthError("No")
    slow.usage, refused.usage = Usage(input_tokens=100), Usage(input_tokens=200)
    client = Retrying(FakeClient(slow, call("add", a=1, b=2), refused), 2, 0)
    with pytest.raises(AuthError):
        mode.run(Agent([add], client=client, hooks=[JsonLinesLog(path), FlatPrice()]))
    billed = [
        (each["event"], each["model"], each["usage"]["input_tokens"], each["estimated_cost_usd"])
        for each in records(path)
        if "usage" in each
    ]
    assert billed == [
        ("retry", "fake-model", 100, 0.5),
        ("response", "fake-model", 10, 0.5),
        ("model_error", "fake-model", 200, 0.5),
    ]


def test_each_event_is_a_line(mode, path):
    limited = RateLimited("Slow", status_code=429, phase="status")
    script = FakeClient(limited, call("add", a=1, b=2), call("add", a=1, b=2), "Three")
    options = SummaryOptions(stall_threshold=2, warn_at=[0.06])
    agent = Agent([add], client=Retrying(script, 2, 0), name="sums", summary_options=options)
    summary = mode.run(agent, hooks=[JsonLinesLog(path)], conversation_id="c1").summary
    lines = records(path)
    assert [line["event"] for line in lines if line["event"] != "text_delta"] == [
        *("conversation_start", "request", "retry", "response", "tool_start", "tool_end"),
        *("request", "response", "stall", "tool_start", "tool_end"),
        *("request", "response", "budget_warning", "conversation_end"),
    ]
    assert {(line["conversation_id"], line["agent_name"]) for line in lines} == {("c1", "sums")}
    assert (lines[2]["status_code"], lines[2]["phase"]) == (429, "status")
    assert sum(line.get("characters", 0) for line in lines) == 5 * mode.streamed
    assert type(summary).model_validate(lines[-1]["summary"]) == summary


def test_no_content_is_recorded_by_default(mode, path):
    run_with_canaries(mode, JsonLinesLog(path))
    assert "canary" not in path.read_text()
    names = {line["tool_name"] for line in records(path) if line["event"] == "tool_end"}
    assert names == {"echo", "fail", "(unknown)"}


def test_all_content_passes_through_redact(mode, path):
    run_with_canaries(mode, JsonLinesLog(path, redact=lambda text: text.replace("canary", "#")))
    assert "canary" not in path.read_text()
    for kind in ("system", "prompt", "thought", "reply", "argument", "failure", "retry", "error"):
        assert f"# {kind}" in path.read_text()


@pytest.mark.parametrize("redact", [int, lambda text: None])
def test_a_broken_redact_loses_no_event_and_leaks_nothing(mode, path, caplog, redact):
    run_with_canaries(mode, JsonLinesLog(path, redact=redact))
    assert "canary" not in path.read_text() + caplog.text
    assert records(path)[1]["system"] == "[redaction failed]"


def test_line_breaks_and_escape_codes_of_every_kind_stay_inside_their_line(path):
    text = "a\u2028b\u2029c\x85d\x0b\r\n\x1b[31m\x7f😀"
    Agent(client=FakeClient("Hi"), hooks=[JsonLinesLog(path, redact=str)]).run(text)
    assert all(line.isprintable() for line in path.read_text().split("\n"))
    assert records(path)[1]["content"] == [{"type": "text", "content": text}]


def test_long_lines_from_many_threads_and_hooks_stay_whole(path):
    def run(number):
        hook = JsonLinesLog(path, redact=str)
        Agent(client=FakeClient(f"{number:02}" * 20_000), hooks=[hook]).run("Go")

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(run, range(48)))
    replies = [line["content"][0]["content"] for line in records(path) if "usage" in line]
    assert sorted(replies) == [f"{number:02}" * 20_000 for number in range(48)]


def test_by_name_it_appends_to_a_private_file_where_it_was_made(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agent = Agent(client=FakeClient("A", "B", "C"), hooks=["jsonl"])
    monkeypatch.chdir(tmp_path.parent)
    agent.run("Go")
    (path := tmp_path / "agentloop-events.jsonl").rename(tmp_path / "rotated")
    agent.run("Go")
    agent.run("Go")
    assert len(records(path)) == 2 * len(records(tmp_path / "rotated")) == 8
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_bad_options_are_refused_at_once(tmp_path):
    with pytest.raises(ConfigurationError, match="cannot be written: No such file"):
        JsonLinesLog(tmp_path / "missing" / "events.jsonl")
    with pytest.raises(ConfigurationError, match="redact must be a function"):
        LoggingLog(redact=True)


def test_the_logger_gets_the_same_records_at_fitting_levels(mode, caplog):
    with caplog.at_level(logging.INFO, "agentloop.events"):
        run_with_canaries(mode, "logging")
    assert "canary" not in caplog.text
    assert all(json.loads(each.getMessage()) == each.agentloop for each in caplog.records)
    levels = {each.agentloop["event"]: each.levelname for each in caplog.records}
    assert "text_delta" not in levels
    assert (levels["request"], levels["model_error"]) == ("INFO", "WARNING")
