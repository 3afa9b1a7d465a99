"""The command on a pseudo-terminal, with a server that asks a question."""

import json
import os
import sys
from pathlib import Path

import pexpect
import pytest
from agentloop_openai.testing import chat_reply
from scenes import chat_env

from agentloop.testing import call

pytestmark = pytest.mark.lengthy


@pytest.mark.parametrize(
    ("keys", "expected"), [(["4\r", "2\r"], "accept guests=4 room='red'"), (["\x03"], "cancel")]
)
def test_a_person_answers_a_servers_question(server, tmp_path, keys, expected):
    script = str(Path(__file__).with_name("desk_server.py"))
    config = tmp_path / "mcp.json"
    config.write_text(json.dumps({"desk": {"command": sys.executable, "args": [script]}}))
    server.add(chat_reply(call("desk_book")), chat_reply("Booked."))
    env = {**os.environ, **chat_env(server), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    words = ["-m", "agentloop_console", "run", "--mcp", str(config), "-s", "Be kind.", "Go"]
    with pexpect.spawn(sys.executable, words, env=env, encoding="utf-8") as child:
        child.expect_exact("desk asks: How many\\u202e guests?")
        for prompt, typed in zip(["[y/N]", "Guests:", "[blue]:"], ["y\r", *keys], strict=False):
            child.expect_exact(prompt)
            child.send(typed)
        child.expect_exact("Booked.")
        child.expect(pexpect.EOF)
    system, *_, result = server.requests[1].json["messages"]
    assert result["content"] == expected
    assert system["content"].startswith("Be kind.")
    assert system["content"].endswith("Book before noon.")
