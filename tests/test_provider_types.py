"""What `agentloop.provider` promises."""

from enum import StrEnum
from typing import get_args

import pytest
from agentloop_openai.testing import chat_reply
from pydantic import BaseModel, ValidationError
from scenes import chat_env, reply

from agentloop import Agent, Settings, build_client, provider
from agentloop.errors import ConfigurationError
from agentloop.provider import (
    AttemptRecord,
    HostedTool,
    LLMClient,
    ModelRequest,
    StopReason,
    ToolChoice,
    ToolSchema,
    Usage,
    supported_hosted_tools,
)
from agentloop.testing import FakeClient, Reply, call
from agentloop.transcript import Message

HELLO = ModelRequest(messages=(Message.from_prompt("Hello"),))


def ask(mode, server, request=HELLO):
    with build_client(Settings.from_env(chat_env(server))) as client:
        return mode.complete(client, request)


def test_the_models_are_frozen_and_refuse_unknown_fields():
    exported = [getattr(provider, name) for name in provider.__all__]
    models = [each for each in exported if isinstance(each, type) and issubclass(each, BaseModel)]
    assert len(models) == 10
    assert all(m.model_config["frozen"] and m.model_config["extra"] == "forbid" for m in models)
    with pytest.raises(ValidationError, match="frozen"):
        HELLO.temperature = 1


def test_stop_reasons_and_tool_choices():
    assert issubclass(StopReason, StrEnum)
    names = "END_TURN TOOL_USE MAX_TOKENS STOP_SEQUENCE REFUSAL ERROR PAUSED UNKNOWN"
    assert [(r.name, r.value) for r in StopReason] == [(n, n.lower()) for n in names.split()]
    assert get_args(ToolChoice) == ("auto", "none", "required")


def test_an_unfamiliar_stop_reason_is_unknown_and_kept(mode, server):
    server.add(chat_reply("Hi.", finish="tired"))
    response = ask(mode, server)
    assert (response.stop_reason, response.raw_stop_reason) == (StopReason.UNKNOWN, "tired")


@pytest.mark.parametrize("stop", StopReason)
def test_only_a_truncated_reply_may_be_empty_or_hold_a_call_without_tool_use(stop):
    if stop is StopReason.MAX_TOKENS:
        assert reply(call("add"), stop=stop).stop_reason is stop
        assert reply(stop=stop).content == ()
    else:
        assert reply(call("add"), stop=stop).stop_reason is StopReason.TOOL_USE
        with pytest.raises(ValidationError, match="may be empty only"):
            reply(stop=stop)


def test_a_schema_is_bare_and_an_unset_temperature_is_left_out(mode, server):
    schema = ToolSchema(name="ping", parameters={"type": "object", "properties": {}})
    server.add(chat_reply("One."), chat_reply("Two."))
    ask(mode, server, HELLO.model_copy(update={"tools": (schema,)}))
    ask(mode, server, HELLO.model_copy(update={"temperature": 0.0}))
    unset, zero = (request.json for request in server.requests)
    assert (schema.strict, unset["tools"][0]["function"]["parameters"]) == (
        False,
        schema.parameters,
    )
    assert ("temperature" in unset, zero["temperature"]) == (False, 0)


def test_unreported_usage_is_none_and_not_zero(mode, server):
    counts = {"prompt_tokens": 9, "completion_tokens": 1}
    details = {"prompt_tokens_details": {"cached_tokens": 0}}
    server.add(chat_reply("A", usage=counts), chat_reply("B", usage=counts | details))
    silent, zero = ask(mode, server).usage, ask(mode, server).usage
    assert silent == Usage(input_tokens=9, output_tokens=1, input_includes_cached=True)
    assert (silent.cache_read_tokens, silent.cost_usd, zero.cache_read_tokens) == (None, None, 0)


def test_a_first_success_has_an_origin_and_an_empty_log(mode, server):
    server.add(chat_reply("Hi."))
    response = ask(mode, server)
    assert (response.attempts, response.retry_wait_seconds, response.attempt_log) == (1, 0, ())
    assert response.origin.raw == [{"role": "assistant", "content": "Hi."}]


def test_a_built_client_retries_and_logs_each_attempt(mode, server):
    busy = Reply(status=429, headers={"retry-after-ms": "5", "x-request-id": "r1"})
    server.add(busy, chat_reply("Hi."))
    response = ask(mode, server)
    assert (response.attempts, response.retry_wait_seconds) == (2, 0.005)
    assert response.attempt_log[0].model_dump() == {
        "attempt": 1,
        "ok": False,
        "error_type": "RateLimited",
        "status_code": 429,
        "phase": "status",
        "request_sent": True,
        "request_id": "r1",
        "wait_seconds": 0.005,
    }
    assert response.attempt_log[1] == AttemptRecord(attempt=2, ok=True, request_sent=True)
    assert set(AttemptRecord.failure(1, OSError()).model_dump(exclude_none=True)) == {
        *("attempt", "ok", "error_type", "wait_seconds")
    }


def test_a_name_a_model_and_complete_make_a_client_that_runs_no_hosted_tools():
    class Least:
        name = property(lambda self: "least")
        model = property(lambda self: "m")

        def complete(self, request):
            return reply("Enough.")

    assert isinstance(Least(), LLMClient)
    assert Agent(client=Least()).run("Go") == "Enough."
    assert supported_hosted_tools(Least()) == frozenset()
    with pytest.raises(ConfigurationError, match="cannot run the hosted tool web_search"):
        Agent([HostedTool(kind="web_search")], client=Least())
    with pytest.raises(ConfigurationError, match="lacks name, model, complete"):
        Agent(client=object())


def test_a_hosted_tool_needs_a_kind_and_is_declared_on_each_request(mode):
    with pytest.raises(ValidationError):
        HostedTool(kind="")
    search, client = (
        HostedTool(kind="web_search"),
        FakeClient(call("x"), "A", hosted_tools=["web_search"]),
    )
    mode.run(Agent([search], client=client))
    assert (search.options, supported_hosted_tools(client)) == ({}, frozenset({"web_search"}))
    assert [request.hosted_tools for request in client.requests] == [(search,)] * 2
