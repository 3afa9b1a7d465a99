"""`check`: what it asks first, what it finds, and that its table gives nothing away."""

import json
import os
import re

import pytest
from agentloop_openai import quirks
from agentloop_openai.testing import chat_reply

from agentloop.testing import Reply, call
from agentloop.transcript import ThinkingPart
from agentloop.wire.media import TEXT_ONLY

CACHED = {"prompt_tokens": 9, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 8}}


def capable(request):
    """A model that can do everything."""
    if "wrong-key" in str(request.headers):
        return Reply({"error": {"message": "Bad key"}}, 401)
    body = request.json
    history, last = json.dumps(body["messages"]), body["messages"][-1]
    tool = body["tools"][0]["function"]["name"] if body.get("tools") else None
    if tool == "photograph" and len(body["messages"]) == 1:
        pieces = [call(tool)]
    elif tool == "locker_code" and last["role"] == "user":
        pieces = [call(tool, name="south" if "south" in history else "north")]
    elif tool == "locker_code":
        pieces = ['{"code": ', last["content"], "}"]
    elif "image/png" in history:
        pieces = ["Green and yellow."]
    else:
        pieces = ["Walnut" if "pdf" in history else "Paris"]
    return chat_reply(ThinkingPart(text="Hm."), *pieces, usage=CACHED)(request)


def outcomes(done):
    [model, *_] = done.json["models"]
    return {each["trial"]: each["outcome"] for each in model["trials"]}


@pytest.fixture
def openai(server):
    os.environ.update(OPENAI_API_KEY="sk-private", OPENAI_BASE_URL=server.url)
    os.environ.update(OPENAI_API="completions", LLM_PROVIDER="openai:gpt-5")


def test_nothing_is_sent_before_the_cost_is_accepted(agentloop, terminal, server, openai):
    done = agentloop("check", stdin=b"y\n")
    assert (done.code, done.out) == (2, "")
    assert re.search(r"up to \d+ calls to openai:gpt-5.* at most about \$\d", done.err)
    user = terminal("check")
    user.answer("own cost?", "\r")
    assert (user.finish(), server.requests) == (130, [])


def test_a_capable_model_passes_every_trial(agentloop, server, openai):
    server.default = capable
    done = agentloop("check", "--yes", "--json", "-m", "openai:gpt-5", "-m", "openai:gpt-5-mini")
    assert (done.code, set(outcomes(done).values())) == (0, {"ok"})
    assert {"reasoning", "pdf", "caching", "switch-model", "wrong-key"} < outcomes(done).keys()


def test_a_model_that_never_finishes_stays_within_what_was_announced(agentloop, server):
    server.default = chat_reply(call("locker_code", name="north"), finish="length")
    done = agentloop("check", "--yes", "--json", "--max-tokens", 100)
    assert len(server.requests) <= int(re.search(r"up to (\d+) calls", done.err)[1])
    assert {request.json["max_tokens"] for request in server.requests} == {100}
    assert (done.code, outcomes(done)["tools"]) == (1, "wrong answer")


@pytest.mark.parametrize("guess", ["Red", "Green", "Perhaps red, green, yellow or blue."])
def test_a_guess_does_not_pass_for_seeing_an_image(agentloop, server, guess):
    server.default = chat_reply(guess)
    done = agentloop("check", "--yes", "--json", "--only=image")
    assert outcomes(done) == {"image": "wrong answer"}


def test_a_client_that_takes_no_images_has_not_failed_to_see_one(agentloop, server, monkeypatch):
    monkeypatch.setitem(quirks._BY_HOST, "127.0.0.1", quirks.Quirks(media=TEXT_ONLY))
    server.default = capable
    done = agentloop("check", "--yes", "--json", "--only=image-result")
    assert (done.code, outcomes(done)) == (0, {"image-result": "unsupported"})


def test_what_a_model_lacks_is_no_failure(agentloop, server):
    server.default = chat_reply("Done.")
    trials = "--only=caching", "--only=reasoning", "--only=wrong-key", "--hosted=web_search"
    done = agentloop("check", "--yes", "--json", *trials)
    assert (done.code, list(outcomes(done).values())) == (0, [*["not seen"] * 3, "unsupported"])


@pytest.mark.parametrize(
    ("model", "shown"),
    [
        ("meta/llama", "meta/llama"),
        ("/home/private/a.gguf", "a.gguf"),
        ("ft:gpt-5:private:name:id", "ft:gpt-5"),
        ("arn:aws:bedrock:eu:private:profile/claude", "claude"),
    ],
)
def test_the_table_holds_nothing_private(agentloop, server, openai, model, shown):
    error = {"error": {"message": "org-private may not use sk-private"}}
    server.default = Reply(error, 401, headers={"x-request-id": "private"})
    done = agentloop("check", "--yes", "-m", f"openai:{model}")
    assert (done.code, len(server.requests)) == (1, 1)
    assert re.search(r"\| text +\| failed .* AuthError, HTTP 401", done.out)
    assert re.search(r"\| tools +\| skipped", done.out)
    assert f"`openai:{shown}`" in done.out
    assert not re.search("private|127.0.0.1", done.out)
    assert ("org-private" in done.err, "sk-private" in done.err) == (True, False)


def test_an_unknown_trial_is_refused(agentloop):
    assert "They are: text, tools" in agentloop("check", "--only", "tols").err
