"""Chromium uses the example page, built and served as the guide says."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from agentloop_openai.testing import chat_reply
from programs import node_environment
from scenes import chat_env
from web_servers import EXAMPLE, chromium, node_modules

from agentloop.testing import altered, call
from agentloop.transcript import ThinkingPart

pytestmark = [pytest.mark.web, pytest.mark.timeout(600)]


def held_back(first, rest, gate):
    """A reply that stays in mid-answer until the file `gate` exists."""

    def chunks(reply):
        beginning, *others = reply.pieces()
        yield beginning
        while not gate.exists():
            time.sleep(0.01)
        yield from others

    return altered(chat_reply(first, rest), lambda reply: reply.in_pieces(chunks(reply)))


@contextmanager
def served(folder, env):
    command = [Path(sys.executable).with_name("agentloop"), "serve", "--port", "0"]
    command += ["--agent", "shop:agent", "--static", "public"]
    with subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.PIPE) as process:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline().decode())[0]
        finally:
            process.kill()


def test_a_customer_sends_approves_reloads_and_stops(server, tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "chat", ignore=lambda *_: ["node_modules"])
    shutil.copytree(Path(__file__).with_name("clients"), folder / "clients")
    (folder / "node_modules").symlink_to(node_modules())
    subprocess.run(["npm", "run", "build"], cwd=folder, env=node_environment(), check=True)
    server.add(
        chat_reply(
            ThinkingPart(text="I should check the order."), call("find_order", order_id="7")
        ),
        chat_reply(
            "Sorry about that. Shall I refund it?", call("refund", order_id="7", cents=2400)
        ),
        held_back("I have refunded", " $24.00.", tmp_path / "rest"),
        chat_reply(call("time_zone")),
        held_back("By noon, unless", " it is late.", tmp_path / "over"),
    )
    with served(folder, chat_env(server, AGENTLOOP_HOME=str(tmp_path))) as url:
        screenshot = os.environ.get("AGENTLOOP_SCREENSHOT") or tmp_path / "chat.png"
        variables = {"HERE": url, "FOLDER": str(tmp_path), "CHROMIUM": chromium()}
        env = node_environment() | variables | {"SCREENSHOT": os.path.abspath(screenshot)}
        try:
            subprocess.run(["node", "clients/page.mjs"], cwd=folder, env=env, check=True)
        finally:
            (tmp_path / "over").touch()
    assert len(server.requests) == 5
    results = [m["content"] for m in server.requests[-1].json["messages"] if m["role"] == "tool"]
    assert results[1:] == ["Refunded 2400 cents.", "Europe/Oslo"]
