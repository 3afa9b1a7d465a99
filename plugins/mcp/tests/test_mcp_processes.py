"""Servers that fail, and the end of every child process. The `plain` fixture checks the latter."""

import asyncio
import json
import logging
import signal
import subprocess
import sys
import threading
import time

import pytest
from agentloop_mcp import MCPServers, ServerUnavailable

from agentloop.errors import ConfigurationError

pytestmark = pytest.mark.lengthy

KEY = "canary-7f3a9c1e"


def test_a_call_that_kills_its_server_is_not_repeated_and_the_next_restarts_it(plain, use):
    with MCPServers({"s": plain(["t"])}, idempotent=True) as servers:
        assert "outcome of this call is unknown" in use(servers.tools, "s_t", die=1).content
        assert use(servers.tools, "s_t").content == "t {}"
        assert len(plain.running()) == 1


def test_a_server_that_cannot_restart_says_that_the_call_was_not_sent(plain, use, tmp_path):
    (folder := tmp_path / "home").mkdir()
    with MCPServers({"s": plain(["t"]) | {"cwd": folder}}) as servers:
        use(servers.tools, "s_t", die=1)
        folder.rmdir()
        assert "not sent" in use(servers.tools, "s_t").content
        folder.mkdir()
        assert use(servers.tools, "s_t").content == "t {}"


def test_a_flood_on_stderr_does_not_block_the_server(plain, use):
    with MCPServers({"s": plain(["t"])}) as servers:
        assert not use(servers.tools, "s_t", noise=1_000_000).is_error


def test_a_crash_at_the_start_shows_stderr_without_keys_or_escapes(plain, caplog):
    code = "import os, sys; sys.exit(f'\\x1b[31mBad keys {os.environ[\"K\"]} {sys.argv[1:]}')"
    arguments = ["-c", code, f"--token={KEY}2", f"postgres://me:{KEY}3@db/x"]
    crashing = {"command": sys.executable, "args": arguments, "env": {"K": KEY}}
    with caplog.at_level(logging.DEBUG), pytest.raises(ServerUnavailable) as caught:
        MCPServers({"good": plain(["t"]), "bad": crashing}).__enter__()
    assert "'bad'" in str(caught.value)
    for shown in (str(caught.value), caplog.text):
        assert "Bad keys *** ['***', '***']" in shown
        assert KEY not in shown
        assert "\x1b[31mBad" not in shown


def test_a_command_with_its_arguments_inside_gets_advice():
    with pytest.raises(ServerUnavailable, match=r"'no-such-program' cannot.*\"args\"") as caught:
        MCPServers({"s": {"command": f"no-such-program --key {KEY}"}}).__enter__()
    assert KEY not in str(caught.value)


def test_a_silent_server_times_out(plain):
    with pytest.raises(ServerUnavailable, match=r"within 0\.3 seconds"):
        MCPServers({"s": plain(silent=True)}, start_timeout_seconds=0.3).__enter__()


def test_an_error_in_the_block_comes_out_as_it_is_and_nothing_is_left(plain, use):
    servers, tools = MCPServers({"s": plain(["t"])}), []

    def fail():
        with servers:
            tools.extend(servers.tools)
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert not plain.running()
    assert "agentloop-mcp" not in [thread.name for thread in threading.enumerate()]
    assert "it was closed" in use(tools, "s_t").content
    with pytest.raises(ConfigurationError, match="only inside"):
        _ = servers.tools
    with servers:
        assert use(servers.tools, "s_t").content == "t {}"


def test_cancelling_the_start_ends_the_server(plain):
    async def main():
        opening = asyncio.create_task(MCPServers({"s": plain(silent=True)}).__aenter__())
        while not plain.running():
            await asyncio.sleep(0.01)
        opening.cancel()
        with pytest.raises(asyncio.CancelledError):
            await opening

    asyncio.run(main())
    assert not plain.running()


PROGRAM = """
import json, os, sys, time
from agentloop_mcp import MCPServers
assert "mcp" not in sys.modules
servers = MCPServers(json.loads(sys.argv[1]))
"""


def start(entry, code):
    command = [sys.executable, "-c", PROGRAM + code, json.dumps({"s": entry})]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_exit_without_closing_kills_even_a_server_that_resists(plain):
    with start(plain(["t"], stubborn=True), "print(len(servers.__enter__().tools))") as program:
        assert program.communicate() == ("1\n", "")
    assert not plain.running()


def test_ctrl_c_twice_still_ends_the_server(plain):
    with start(plain(silent=True, stubborn=True), "with servers: pass") as program:
        while not plain.running():
            time.sleep(0.05)
        for _ in range(2):
            time.sleep(0.3)
            program.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in program.communicate()[1]
    assert not plain.running()
