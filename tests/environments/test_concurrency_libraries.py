"""gevent, eventlet and uvloop. Each changes its whole process, so each gets its own."""

import ssl
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import trustme
from agentloop_openai.testing import chat_reply
from scenes import chat_env
from waits import wait_until

from agentloop.testing import Reply, ScriptedServer, call

pytestmark = pytest.mark.lengthy

PROGRAM = Path(__file__).with_name("hosted_program.py")


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("library", ["gevent", "eventlet", "uvloop"])
def test_agents_work_under(library, scheme, tmp_path):
    def answer(request):
        last = request.json["messages"][-1]
        if last["role"] == "tool":
            return chat_reply(last["content"], "!")(request)
        if last["content"] == "silence":
            return Reply(raw=True, end="hang")
        if last["content"] == "endless":
            reply = chat_reply("On")(request)
            return replace(reply, chunks=reply.pieces()[:1], end="hang")
        if last["content"].startswith("together"):
            all_under_way.wait(30)
        return chat_reply(call("shout", text=last["content"]))(request)

    all_under_way, authority = threading.Barrier(30), trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").configure_cert(tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    with ScriptedServer(default=answer, tls=tls if scheme == "https" else None) as server:
        env = chat_env(server, SSL_CERT_FILE=str(tmp_path / "ca.pem"), LLM_MAX_ATTEMPTS="1")
        command = [sys.executable, "-W", "ignore", "-W", "error::ResourceWarning", PROGRAM, library]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen(command, env=env, text=True, **pipes) as program:
            try:
                assert program.stdout.readline() == "done\n", program.stderr.read()
                wait_until(lambda: not server.open_connections)
                assert program.communicate(timeout=30) == ("", "")
            finally:
                program.kill()
