import pytest
from agentloop_openai.testing import chat_reply, error_reply
from agentloop_vllm.testing import TOO_LONG
from scenes import add

from agentloop import Agent, errors
from agentloop.testing import Reply, call

TOKENS = {"MODAL_PROXY_TOKEN_ID": "wk-scripted", "MODAL_PROXY_TOKEN_SECRET": "ws-scripted"}


def vllm(server, **arguments):
    env = {"VLLM_BASE_URL": server.url, "LLM_MAX_ATTEMPTS": "1"}
    return Agent.from_env(env, [add], model="vllm:m", **arguments)


def modal(server, tokens=TOKENS, **arguments):
    env = {"MODAL_ENDPOINT_URL": server.url, "MODAL_ENDPOINT_MODEL": "m", **tokens}
    return Agent.from_env({**env, "LLM_RETRY_WAIT_SECONDS": "0.0001"}, **arguments)


def no_room(window):
    return error_reply(
        400,
        f"This model's maximum context length is {window} tokens. However, you requested 16000 "
        "output tokens and your prompt contains at least 900 input tokens.",
        code=400,
    )


def limits(server):
    return [request.json.get("max_tokens") for request in server.requests]


@pytest.mark.parametrize(("window", "next_run"), [(4096, None), (16384, 16000)])
def test_the_default_max_tokens_works_with_a_small_context(mode, server, window, next_run):
    server.add(no_room(window), chat_reply(call("add", a=1, b=2)), chat_reply("3"))
    server.add(chat_reply("Hi."))
    with vllm(server) as agent:
        result = mode.run(agent)
        mode.run(agent)
    assert (result.text, result.summary.provider_retries) == ("3", 1)
    assert limits(server) == [16000, None, None, next_run]


def test_a_prompt_that_is_too_long_by_itself_is_an_overflow(mode, server):
    server.add(no_room(4096), TOO_LONG)
    with vllm(server) as agent, pytest.raises(errors.ContextLengthExceeded) as caught:
        mode.run(agent)
    assert len(caught.value.attempt_log) == len(server.requests) == 2


def test_a_matched_stop_string_is_told_from_a_stop_token(server):
    choice = {"message": {"content": "Here"}, "finish_reason": "stop"}
    server.add(*[{"choices": [{**choice, "stop_reason": match}]} for match in ("END", 154827)])
    with vllm(server) as agent:
        ends = [agent.run_result("Hello").transcript.messages[-1].stop_reason for _ in range(2)]
    assert ends == ["stop_sequence", "end_turn"]


def test_modal_continues_after_a_303_without_running_the_work_again(mode, server):
    later = Reply("", 303, {"location": "/v1/chat/completions?call=7"})
    server.add(later, later, Reply("", 503), chat_reply("Here."))
    with modal(server) as agent:
        assert mode.run(agent).text == "Here."
    assert [request.method for request in server.requests] == ["POST", "GET", "GET", "GET"]
    assert server.requests[0].path == "/v1/chat/completions"
    tokens = {(r.headers["modal-key"], r.headers["modal-secret"]) for r in server.requests}
    assert tokens == {tuple(TOKENS.values())}


def test_a_cold_start_outlasts_the_usual_attempts(mode, server):
    server.add(*[Reply("", 503)] * 6, chat_reply("Here."))
    with modal(server) as agent:
        assert mode.run(agent).text == "Here."


def test_a_cold_start_ends_at_the_deadline(server):
    server.default = Reply("", 503)
    ends = errors.ProviderUnavailable, errors.LoopBudgetExceeded
    with modal(server, deadline_seconds=0.1) as agent, pytest.raises(ends):
        agent.run("Hello")


def test_missing_proxy_auth_names_the_variables(server):
    server.add(Reply("modal-http: missing credentials for proxy authorization", 401))
    agent = modal(server, {"LLM_PROVIDER": "modal"})
    with agent, pytest.raises(errors.AuthError, match="MODAL_PROXY_TOKEN_ID"):
        agent.run("Hello")


@pytest.mark.parametrize(
    ("token_id", "cause"), [("", "Set MODAL_PROXY_TOKEN_ID"), ("ak-account", "proxy auth token")]
)
def test_half_a_token_or_an_account_token_is_refused(server, token_id, cause):
    with pytest.raises(errors.ConfigurationError, match=cause):
        modal(server, {**TOKENS, "MODAL_PROXY_TOKEN_ID": token_id})
