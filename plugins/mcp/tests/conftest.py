import json
import os
import sys
from pathlib import Path

import pytest

from agentloop import Agent
from agentloop.testing import FakeClient, call


class PlainServers:
    """Makes config entries for plain_server.py, and knows which of their processes live."""

    def __init__(self, folder):
        self.folder, self.pid_files = folder, []

    def __call__(self, *pages, **plan):
        self.pid_files.append(self.folder / f"{len(self.pid_files)}.pid")
        pages = [[{"name": t} if isinstance(t, str) else t for t in page] for page in pages]
        plan |= {"pages": pages, "pid_file": str(self.pid_files[-1])}
        script = str(Path(__file__).with_name("plain_server.py"))
        return {"command": sys.executable, "args": ["-S", script, json.dumps(plan)]}

    def running(self):
        return [pid for pid in map(self._pid, self.pid_files) if pid]

    def _pid(self, file):
        try:
            os.kill(pid := int(file.read_text()), 0)
        except (ProcessLookupError, FileNotFoundError, ValueError):
            return None
        return pid


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """The data folder, so that no test reads or writes the user's own tokens."""
    monkeypatch.setenv("AGENTLOOP_HOME", str(tmp_path / "data"))
    return tmp_path / "data"


@pytest.fixture
def plain(tmp_path):
    servers = PlainServers(tmp_path)
    yield servers
    assert not servers.running()


@pytest.fixture
def use():
    """Has an agent call one tool, and gives the result that the model sees."""

    def run(tools, name, /, **arguments):
        agent = Agent(tools, client=FakeClient(call(name, **arguments), "Done"))
        return agent.run_result("Go").transcript.messages[2].tool_results[0]

    return run
