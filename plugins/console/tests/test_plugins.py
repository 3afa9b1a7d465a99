"""`plugins`, and the package that `new-provider` writes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from agentloop_openai.testing import chat_reply

from agentloop.testing import call


def test_plugins_shows_needs_and_failures_but_no_values(agentloop, install):
    install("broken_plugin", "print('noise')\nraise RuntimeError('no disk')", hooks="broken")
    os.environ["OPENAI_API_KEY"] = "sk-secret"
    done = agentloop("plugins")
    assert "  openai (agentloop-openai 0.2.0+git)\n" in done.out
    assert "needs: OPENAI_API_KEY (set)" in done.out
    assert "'broken' from broken_plugin 1.0 failed to load: RuntimeError: no disk" in done.out
    assert "sk-secret" not in done.out
    del os.environ["COMPATIBLE_MODEL"]
    providers = {each["name"]: each for each in agentloop("plugins", "--json").json["providers"]}
    assert providers["compatible"]["missing"] == ["COMPATIBLE_MODEL"]


@pytest.mark.parametrize("name", ["../up", "9lives", "two words", "", "compatible", "core", "mine"])
def test_a_bad_or_taken_name_writes_nothing(agentloop, name):
    Path("agentloop-mine").mkdir()
    before = set(Path("..").rglob("*"))
    assert agentloop("new-provider", name).code == 2
    assert set(Path("..").rglob("*")) == before


@pytest.mark.packaging
def test_a_new_provider_installs_passes_its_tests_and_runs_an_agent(agentloop, server, tmp_path):
    def python(*arguments):
        done = subprocess.run(
            [sys.executable, "-m", *arguments], input="", capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert agentloop("new-provider", "Big_Cloud").code == 0
    package, site = "./agentloop-big-cloud", str(tmp_path / "site")
    assert "acme" not in "".join(f.read_text().lower() for f in Path(package).rglob("*.*"))
    python("ruff", "check", package)
    python("ruff", "format", "--check", package)
    offline = "--isolated", "--no-index", "--no-deps", "--no-build-isolation"
    python("pip", "install", *offline, "--target", site, package)
    os.environ.update(PYTHONPATH=site, BIG_CLOUD_BASE_URL=server.url, BIG_CLOUD_API_KEY="key")
    assert " passed" in python("pytest", "-q", "-W", "error", package)
    server.add(chat_reply(call("add", a=1, b=2)), chat_reply("Three."))
    answer = python("agentloop_console", "run", "-m", "big-cloud:m", "-t", "tools.py", "Add")
    assert (answer, server.requests[1].json["messages"][-1]["content"]) == ("Three.\n", "3")
