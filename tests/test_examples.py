"""The programs in docs/examples, run as their users would run them."""

import json
import os
import runpy
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from threading import Event

import httpx
import obliging
import pytest
from agentloop_anthropic.testing import CITED, SEARCH, messages_reply
from agentloop_batch.testing import BatchApis
from agentloop_openai.testing import chat_reply, responses_reply
from scenes import chat_env

from agentloop.testing import Reply, call

pytestmark = pytest.mark.lengthy

EXAMPLES = Path(__file__).parents[1] / "docs/examples"


@contextmanager
def support_service(env, loop):
    """The example under uvicorn, ended by kill -9."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", "--factory", "support_api:create_app"]
        command += ["--loop", loop, "--app-dir", EXAMPLES, "--fd", str(listener.fileno())]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with (
            subprocess.Popen(command, env=env, pass_fds=[listener.fileno()]) as process,
            httpx.Client(base_url=url, timeout=60, trust_env=False) as client,
        ):
            try:
                yield client
            finally:
                process.kill()


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_the_support_agent_refunds_once_after_a_restart(server, tmp_path, loop):
    def lines(response):
        return [json.loads(line) for line in response.text.splitlines()]

    env = chat_env(server, STAFF_TOKEN="staff", SUPPORT_DATABASE=str(tmp_path / "support.db"))
    wanted = call("refund", order_id="7", cents=500)
    server.add(chat_reply("One ", "moment.", wanted), chat_reply("Hi."), chat_reply("Refunded."))
    with support_service(env, loop) as client:
        asked = client.post("/messages", json={"text": "Refund 7"}, headers={"x-customer": "ada"})
        waiting = {"waiting": {wanted.id: wanted.arguments}}
        assert lines(asked) == [{"text": "One "}, {"text": "moment."}, waiting]
    with support_service(env, loop) as client:
        client.post("/messages", json={"text": "Hello"}, headers={"x-customer": "bob"})
        forged, first, second = (
            client.post("/customers/ada/decisions", json={wanted.id: True}, headers=headers)
            for headers in [{"x-staff-token": token} for token in ("guess", "staff", "staff")]
        )
    assert forged.status_code == 403
    assert lines(first) == [{"text": "Refunded."}, {"status": "completed"}]
    assert lines(second) == [{"error": "ConfigurationError"}]
    _, bobs, resumed = (request.json["messages"] for request in server.requests)
    assert [message["content"] for message in bobs[1:]] == ["Hello"]
    assert [message["content"] for message in resumed[1:]] == [
        "Refund 7",
        "One moment.",
        "Refunded.",
    ]


@pytest.mark.parametrize("anthropic_is_up", [True, False])
def test_the_research_agent_cites_and_falls_back(server, monkeypatch, capsys, anthropic_is_up):
    text = json.dumps({"answer": "At six.", "doubts": ["Which coast?"]})
    if anthropic_is_up:
        server.add(messages_reply(*SEARCH, CITED | {"text": text}))
    else:
        server.add(Reply(status=402), responses_reply(text))
    monkeypatch.setattr(os, "environ", obliging.variables(server.url))
    runpy.run_path(EXAMPLES / "research.py")["main"]("When is high tide?")
    *printed, spent = capsys.readouterr().out.splitlines()
    source = ["Source: Tides <https://example.com/tides>"] * anthropic_is_up
    assert printed == ["At six.", "Unsure: Which coast?", *source]
    assert 0 < float(spent.removeprefix("Spent about $").rstrip(".")) < 1
    assert server.requests[-1].json["tools"][0]["type"].startswith("web_search")


def test_the_batch_of_a_thousand_resumes_after_a_kill(server, tmp_path):
    def echo(request):
        return messages_reply(request.json["messages"][0]["content"][0]["text"].upper())(request)

    def holding(request):
        reply = apis(request)
        submitted.set()
        return reply

    apis, submitted = BatchApis(echo), Event()
    server.default, apis.paused = holding, True
    prompts = [f"prompt {number}" for number in range(1000)]
    (tmp_path / "prompts.txt").write_text("\ufeff" + "\r\n".join(prompts), encoding="utf-8")
    command = [sys.executable, EXAMPLES / "batch.py", tmp_path / "prompts.txt"]
    env = {"ANTHROPIC_API_KEY": "scripted-key", "ANTHROPIC_BASE_URL": server.url}
    with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as first:
        submitted.wait(60)
        first.kill()
    assert apis.batches
    apis.paused = False
    second = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    rows = [json.loads(line) for line in second.stdout.splitlines()]
    assert rows == [{"prompt": prompt, "answer": prompt.upper()} for prompt in prompts]
    assert "1000/1000" in second.stderr
    assert sum(len(batch.requests) for batch in apis.batches) == len(prompts)


def test_a_third_partys_three_packages_work_together(server, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-build-isolation"]
    packages = sorted((EXAMPLES / "packages").iterdir())
    subprocess.run([*pip, "--no-deps", "--target", tmp_path / "site", *packages], check=True)
    server.add(chat_reply("See page 7."))
    env = {"ACME_API_KEY": "acme-key", "ACME_BASE_URL": server.url, "HOME": str(tmp_path)}
    command = [Path(sys.executable).with_name("agentloop"), "run", "How do I descale it?"]
    done = subprocess.run(
        [*command, "--hosted", "manual_search", "--hook", "meter"],
        env=env | {"PYTHONPATH": str(tmp_path / "site")},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, "See page 7.\n"), done.stderr
    assert "meter: acme used 15" in done.stderr
    assert server.requests[0].json["tools"] == [{"type": "manual_search", "max_results": 3}]
