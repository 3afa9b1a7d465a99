"""The pytest plugin, as a user's project meets it: through its entry point."""

import os
import subprocess
import sys

import pytest
from agentloop_openai.testing import chat_reply
from scenes import chat_env

TESTS = """
import os

import pytest

from agentloop import Agent
from agentloop.errors import ConfigurationError


@pytest.mark.parametrize("prompt", ["a/b", "a:b"])
def test_greeting(recorded, prompt):
    assert Agent(client=recorded()).run(prompt) == "Hi"
    assert Agent(client=recorded()).run("Again") == "Hi"


def test_unmarked():
    env = {"COMPATIBLE_BASE_URL": os.environ["SERVER"], "COMPATIBLE_MODEL": "scripted"}
    with Agent.from_env(env, model="compatible") as agent:
        with pytest.raises(ConfigurationError, match="forbidden"):
            agent.run("Hello")


@pytest.mark.real_calls
def test_marked():
    env = {"COMPATIBLE_BASE_URL": os.environ["SERVER"], "COMPATIBLE_MODEL": "scripted"}
    with Agent.from_env(env, model="compatible") as agent:
        assert agent.run("Hello") == "Hi"
"""


@pytest.fixture
def run_pytest(tmp_path, server):
    def run(*arguments, **env):
        command = [sys.executable, "-m", "pytest", "-q", "--strict-markers", *arguments]
        env = {**os.environ, "SERVER": server.url, **env}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout

    return run


def test_the_fixture_records_only_on_request_and_then_replays(tmp_path, server, run_pytest):
    (tmp_path / "test_shop.py").write_text(TESTS)
    (tmp_path / "pytest.ini").write_text("[pytest]\nforbid_real_calls = true\n")
    server.default = chat_reply("Hi")
    assert "4 passed" in run_pytest("--record-llm=new", **chat_env(server))
    files = sorted((tmp_path / "recordings" / "test_shop").iterdir())
    assert (len(files), len(server.requests)) == (4, 5)

    files[0].unlink()
    output = run_pytest("-k", "greeting")
    assert "1 failed, 1 passed" in output
    assert "--record-llm=new" in output
    assert len(server.requests) == 5

    assert "2 passed" in run_pytest("-k", "greeting", "--record-llm=all", **chat_env(server))
    assert len(server.requests) == 9


def test_a_project_that_does_not_use_the_plugin_imports_none_of_agentloop(tmp_path, run_pytest):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_light(pytestconfig):\n"
        "    assert pytestconfig.pluginmanager.has_plugin('agentloop')\n"
        "    assert 'agentloop' not in sys.modules\n"
    )
    assert "1 passed" in run_pytest()
