"""Runs the command in this process, with a home, a folder and variables of its own."""

import io
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pexpect
import pytest
from agentloop_console.cli import main
from scenes import chat_env

TOOLS = '''
from agentloop import tool

def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b

@tool(needs_approval=True)
def refund(order: str) -> str:
    """Refund an order."""
    with open("refunds.txt", "a") as file:
        file.write(f"{order};")
    return "refunded"
'''


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def home(server, tmp_path, monkeypatch):
    """The data folder. The working folder beside it holds tools.py."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("tools.py").write_text(TOOLS)
    kept = {
        name: os.environ[name]
        for name in ("PATH", "LANG", "PYTHONPATH", "PYTHONPYCACHEPREFIX")
        if name in os.environ
    }
    env = chat_env(server, **kept, HOME=str(tmp_path), AGENTLOOP_HOME=str(tmp_path / "home"))
    with mock.patch.dict(os.environ, env, clear=True):
        yield tmp_path / "home"


@pytest.fixture
def agentloop(capfd, monkeypatch):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        folder = os.getcwd()
        with pytest.raises(SystemExit) as stop, mock.patch.dict(os.environ):
            main([str(each) for each in arguments], prog_name="agentloop")
        os.chdir(folder)
        return Done(stop.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a one-module distribution on the path, with entry points by kind and name."""

    def write(module, source, **kinds):
        info = tmp_path / "site" / f"{module}-1.0.dist-info"
        info.mkdir(parents=True)
        (info.parent / f"{module}.py").write_text(source)
        (info / "METADATA").write_text(f"Name: {module}\nVersion: 1.0\n")
        groups = [f"[agentloop.{kind}]\n{n} = {module}:{n}\n" for kind, n in kinds.items()]
        (info / "entry_points.txt").write_text("".join(groups))
        monkeypatch.syspath_prepend(info.parent)
        monkeypatch.delitem(sys.modules, module, raising=False)

    return write


class Terminal(pexpect.spawn):
    def answer(self, question, keys):
        self.expect_exact(question)
        self.send(keys)

    def finish(self):
        self.expect(pexpect.EOF)
        self.wait()
        return self.exitstatus


@pytest.fixture
def terminal():
    """Starts the command in another process, on a pseudo-terminal."""
    children = []

    def spawn(*arguments, **variables):
        env = {**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", **variables}
        command = ["-m", "agentloop_console", *arguments]
        children.append(Terminal(sys.executable, command, env=env, encoding="utf-8"))
        return children[-1]

    yield spawn
    for child in children:
        child.close(force=True)
