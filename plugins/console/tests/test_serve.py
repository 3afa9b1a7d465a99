"""`agentloop serve`, in a process of its own."""

import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
from agentloop_openai.testing import chat_reply

from agentloop.testing import call

PAGE = "http://localhost:5173"
MESSAGE = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "1 + 2?"}]}


def test_it_serves_an_agent_and_a_page_to_this_machine_alone(server, home):
    server.add(chat_reply(call("add", a=1, b=2)), chat_reply("Three."))
    Path("public").mkdir()
    Path("public/index.html").write_text("The page.")
    command = [sys.executable, "-m", "agentloop_console", "serve", "-t", "tools.py", "--port", "0"]
    command += ["--static", "public", "--origin", PAGE, "--no-save"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                foreign, renamed, allowed = (
                    client.post("/chat/ai-sdk", json={"id": "c", "messages": [MESSAGE]}, headers=h)
                    for h in ({"origin": "http://a.test"}, {"host": "a.test"}, {"origin": PAGE})
                )
                assert client.get("/").text == "The page."
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert (foreign.status_code, renamed.status_code, process.returncode) == (403, 400, 130)
    assert allowed.headers["access-control-allow-origin"] == PAGE
    assert not home.exists()
    assert '"output":"3"' in allowed.text
    assert '"delta":"Three."' in allowed.text


def test_a_port_that_is_taken_is_named(agentloop):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = agentloop("serve", "--port", port := taken.getsockname()[1])
    assert done.code == 2
    assert f"The port {port} is not free" in done.err
