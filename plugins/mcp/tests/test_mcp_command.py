"""The command's --ask, with servers that are down or whose lists change."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from agentloop_openai.testing import chat_reply
from scenes import chat_env

from agentloop.testing import call

DOWN = {"command": "no-such-program", "optional": True}
DESK = {"command": sys.executable, "args": [str(Path(__file__).with_name("desk_server.py"))]}


@pytest.fixture
def agentloop(server, tmp_path):
    def run(servers, *words):
        (config := tmp_path / "mcp.json").write_text(json.dumps(servers))
        command = [sys.executable, "-m", "agentloop_console", "run", "--mcp", config, *words, "Go"]
        env = {**os.environ, **chat_env(server)}
        return subprocess.run(command, env=env, input="", capture_output=True, text=True)

    return run


@pytest.mark.parametrize(("pattern", "code"), [("crm_*", 0), ("comit", 7), ("git_comit", 2)])
def test_ask_while_an_optional_server_is_down(agentloop, server, plain, pattern, code):
    server.add(chat_reply(call("git_commit")), chat_reply("Done."))
    done = agentloop({"git": plain(["commit"]), "crm": DOWN}, "--ask", pattern)
    assert (done.returncode, "matches no tool" in done.stderr) == (code, True)


def test_a_tool_that_appears_later_is_offered_and_asked_about(agentloop, server):
    server.add(chat_reply(call("desk_unlock")), chat_reply(call("desk_wipe")))
    done = agentloop({"desk": DESK}, "--ask", "desk_[bw]*", "--json")
    assert (done.returncode, "desk_wipe" in str(json.loads(done.stdout)["waiting"])) == (7, True)
