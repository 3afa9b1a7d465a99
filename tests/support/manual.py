"""Runs the Python of every page, in order, as one program in an empty folder.

A block with a title is a file to write. One titled `test_...` is then run with pytest. A block
titled "output" is what the page's program prints.
"""

import os
import re
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path

import obliging
import pytest

BLOCK = re.compile(r'^( *)```(\w+)(?: title="(.+?)")?\n(.*?)^\1```$', re.DOTALL | re.MULTILINE)
NEEDS = re.compile(r"<!-- needs: (\w+) -->")

# Keeps a wrong example from ever reaching a real provider.
GUARD = """
import sys
def guard(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise RuntimeError(f"The page tried to reach {arguments[0]}.")
sys.addaudithook(guard)
"""


def marks_of(page):
    return [getattr(pytest.mark, need) for need in NEEDS.findall(page)]


def run_page(page, server, tmp_path):
    server.default, program, expected = obliging.answer, [], []
    for _, language, title, code in BLOCK.findall(page):
        if title == "output":
            expected.append(textwrap.dedent(code))
        elif title:
            (tmp_path / title).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / title).write_text(textwrap.dedent(code), encoding="utf-8")
        elif language == "python":
            program.append(textwrap.dedent(code))
    (tmp_path / "page.py").write_text("\n".join(program), encoding="utf-8")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    env = {"PATH": path, "HOME": str(tmp_path)}
    if "real" in NEEDS.findall(page):  # it downloads a model into the usual cache
        env = dict(os.environ)
    else:
        (tmp_path / "guard").mkdir()
        (tmp_path / "guard/sitecustomize.py").write_text(GUARD)
        env["PYTHONPATH"] = str(tmp_path / "guard")
    env |= obliging.variables(server.url)

    def run(*arguments):
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    with ExitStack() as stack:
        if "temporal" in NEEDS.findall(page):
            from temporal_server import temporal_server

            env["TEMPORAL_ADDRESS"] = stack.enter_context(temporal_server())
        if "postgres" in NEEDS.findall(page):
            from postgres_server import postgres_server

            env["DATABASE_URL"] = stack.enter_context(postgres_server()).url
        printed = run("page.py")
        assert all(lines in printed for lines in expected), printed
        if list(tmp_path.rglob("test_*.py")):
            run("-m", "pytest", "-q")
