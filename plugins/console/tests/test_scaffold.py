"""The packages that the scaffold writes. `tests/test_packaging.py` installs and tests them."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from agentloop_console.scaffold import TEMPLATES
from agentloop_openai.testing import chat_reply

from agentloop.testing import call

GIT = {"vcs": "git", "commit_id": "0a1b2c", "requested_revision": "main"}


def python(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", *arguments], input="", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "name", ["../up", "9lives", "two words", "", "x", "compatible", "core", "mine", "openai-compat"]
)
def test_a_bad_or_taken_name_writes_nothing(agentloop, name):
    Path("agentloop-mine").mkdir()
    before = set(Path("..").rglob("*"))
    assert agentloop("new-provider", name).code == 2
    assert set(Path("..").rglob("*")) == before


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_package_is_tidy_has_its_own_name_and_requires_none_of_ours(agentloop, kind):
    assert agentloop("new-plugin", kind, "Big_Cloud").code == 0
    package = Path("agentloop-big-cloud")
    text = "".join(file.read_text() for file in package.rglob("*.*"))
    assert not [word for word in ("acme", "plugin_", "core_") if word in text.lower()]
    project = tomllib.loads((package / "pyproject.toml").read_text())["project"]
    assert "agentloop" not in str([project["dependencies"], project["optional-dependencies"]])
    python("ruff", "check", package)
    python("ruff", "format", "--check", package)


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "https://host/a.git", "vcs_info": GIT}, "git+https://host/a.git@0a1b2c"),
        (
            {"url": "ssh://git@host/a", "vcs_info": GIT, "subdirectory": "lib"},
            "'git+ssh://git@host/a@0a1b2c#subdirectory=lib'",
        ),
        ({"url": "file:///my%20src/acme", "dir_info": {}}, "file:///my%20src/acme"),
        ({"url": "file:///$(src)", "dir_info": {"editable": True}}, "-e 'file:///$(src)'"),
        ({"url": "https://host/a.whl?token=secret", "archive_info": {}}, "https://host/a.whl"),
        (None, "--find-links FOLDER_OF_WHEELS agentloop-core==0.7.3+git"),
    ],
)
def test_the_install_command_takes_the_core_from_where_it_came(
    agentloop, tmp_path, monkeypatch, origin, source
):
    info = tmp_path / "site" / "agentloop_core-0.7.3+git.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: agentloop-core\nVersion: 0.7.3+git\n")
    if origin:
        (info / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(info.parent)
    command = f"pip install {source} -e '.[test]'\n"
    assert command in agentloop("new-provider", "mine").out
    assert command in Path("agentloop-mine/README.md").read_text()
    project = tomllib.loads(Path("agentloop-mine/pyproject.toml").read_text())["project"]
    assert list(project["entry-points"]["agentloop.core"]) == ["0.7"]


@pytest.mark.packaging
def test_a_new_provider_and_observer_serve_the_command(agentloop, server, tmp_path):
    assert agentloop("new-provider", "big-cloud").code == 0
    assert agentloop("new-plugin", "observer", "meter").code == 0
    offline = "--isolated", "--no-index", "--no-build-isolation"
    site = str(tmp_path / "site")
    python("pip", "install", *offline, "--target", site, *Path.cwd().glob("agentloop-*"))
    os.environ.update(PYTHONPATH=site, BIG_CLOUD_BASE_URL=server.url, BIG_CLOUD_API_KEY="key")
    server.add(chat_reply(call("add", a=1, b=2)), chat_reply("Three."))
    options = "-m", "big-cloud:m", "-t", "tools.py", "--hook", "meter"
    answer = python("agentloop_console", "run", *options, "Add")
    assert (answer, server.requests[1].json["messages"][-1]["content"]) == ("Three.\n", "3")
