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
from inspect import signature
from pathlib import Path

import obliging
import pytest

from agentloop.hooks import HookSpecs

ROOT = Path(__file__).parents[1]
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


def pages():
    found = [ROOT / "README.md", *ROOT.glob("plugins/*/README.md"), *ROOT.glob("docs/**/*.md")]
    for path in sorted(found):
        if "```python" in (text := path.read_text(encoding="utf-8")):
            marks = [getattr(pytest.mark, need) for need in NEEDS.findall(text)]
            yield pytest.param(text, id=str(path.relative_to(ROOT)), marks=marks)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", list(pages()))
def test_the_code_on_a_page_runs(page, server, tmp_path):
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
        printed = run("page.py")
        assert all(lines in printed for lines in expected), printed
        if list(tmp_path.rglob("test_*.py")):
            run("-m", "pytest", "-q")


def test_the_reference_lists_every_hook_with_its_arguments():
    page = (ROOT / "docs/reference/hooks.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)` \|(.*?)\|", page, re.MULTILINE)
    listed = {name: ["self", *re.findall(r"\w+", arguments), "context"] for name, arguments in rows}
    hooks = {name: spec for name, spec in vars(HookSpecs).items() if not name.startswith("_")}
    assert listed == {name: list(signature(spec).parameters) for name, spec in hooks.items()}
