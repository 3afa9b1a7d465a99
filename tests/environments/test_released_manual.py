"""A program that follows the released manual still works. The manual is read from git."""

import ast
import io
import json
import pkgutil
import re
import subprocess
import sys
import tarfile
import textwrap
from pathlib import Path

import pytest
from manual import BLOCK, marks_of, run_page

ROOT = Path(__file__).parents[2]
RELEASE = "b26a55a"
# Public only by their spelling: none had a docstring, and no page named them.
REMOVED = {
    "agentloop.client.Client.offline_only",
    "agentloop.wire.truncation.SMALLEST_USUAL_WINDOW",
    "agentloop.wire.truncation.SMALLEST_WINDOW",
}
# These look like our import paths: a metric's attribute, and a class of another library.
NOT_OURS = {"agentloop.cost.source", "agentloop.retry.RetryingClient"}

# Run on the released source: the names that its API reference showed beneath each path.
LIST_MEMBERS = """
import ast, inspect, json, pkgutil, sys, textwrap

def defined_in(source):
    for node in source.body:
        targets = getattr(node, "targets", [getattr(node, "target", node)])
        if not isinstance(node, ast.Import | ast.ImportFrom):
            names = [getattr(each, "name", getattr(each, "id", "_")) for each in targets]
            yield from (name for name in names if not name.startswith("_"))

def members(path, found):
    yield path
    if inspect.ismodule(found):
        names = getattr(found, "__all__", None) or defined_in(ast.parse(inspect.getsource(found)))
    elif inspect.isclass(found) and found.__module__.startswith("agentloop"):
        names = defined_in(ast.parse(textwrap.dedent(inspect.getsource(found))).body[0])
    else:
        return
    for name in names:
        yield from members(f"{path}.{name}", getattr(found, name, None))

import agentloop
assert agentloop.__file__.startswith(sys.argv[1])
print(json.dumps([name for p in sys.argv[2:] for name in members(p, pkgutil.resolve_name(p))]))
"""


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, check=True).stdout


def released(path):
    return git("show", f"{RELEASE}:{path}").decode()


def released_pages(holding):
    found = git("grep", "-lF", holding, RELEASE, "--", "docs/*.md", "*README.md").decode()
    return [line.partition(":")[2] for line in found.splitlines()]


def pages_with_code():
    try:
        paths = released_pages("```python")
    except (OSError, subprocess.CalledProcessError):  # not a full clone: fail only if selected
        return [pytest.param("README.md", marks=pytest.mark.packaging)]
    # A page that needs a model or a server runs with the tests that have one.
    return [
        pytest.param(path, marks=marks_of(released(path)) or pytest.mark.packaging)
        for path in paths
    ]


def exists(path):
    """A field of a model or a dataclass is no attribute of its class."""
    parent, _, name = path.rpartition(".")
    try:
        pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        if not (parent and exists(parent)):
            return False
        bases = getattr(pkgutil.resolve_name(parent), "__mro__", ())
        return any(name in getattr(base, "__annotations__", ()) for base in bases)
    return True


@pytest.mark.packaging
def test_every_name_in_the_api_reference_is_still_there_or_has_an_upgrade_step(tmp_path):
    with tarfile.open(fileobj=io.BytesIO(git("archive", RELEASE, "agentloop"))) as source:
        source.extractall(tmp_path, filter="data")
    reference = released("docs/reference/api.md")
    command = [sys.executable, "-c", LIST_MEMBERS, tmp_path, *re.findall(r"::: (\S+)", reference)]
    names = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert "agentloop.transcript.Transcript.messages" in names
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    for name in {name for name in names if not exists(name)} - REMOVED:
        assert f"`{'.'.join(name.split('.')[-2:])}`" in changelog.partition("### Upgrading")[2]


@pytest.mark.packaging
def test_every_import_and_dotted_name_in_the_text_is_still_there_or_has_an_upgrade_step():
    names = set()
    for page in map(released, released_pages("agentloop")):
        # One dot also makes the name of a span's attribute, of a logger or of an entry point.
        names.update(re.findall(r"`(agentloop(?:_\w+|\.\w+)(?:\.\w+)+)[`(]", page))
        for _, language, _, code in BLOCK.findall(page):
            for node in ast.walk(ast.parse(textwrap.dedent(code) if language == "python" else "")):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("agentloop"):
                    names.update(f"{node.module}.{alias.name}" for alias in node.names)
    assert "agentloop.Agent" in names
    ours = {name for name in names - NOT_OURS if "_acme" not in name}  # the tutorial's own
    assert {name for name in ours if not exists(name)} <= REMOVED


@pytest.mark.timeout(900)
@pytest.mark.parametrize("path", pages_with_code())
def test_the_code_on_a_page_runs_unchanged(path, server, tmp_path):
    run_page(released(path), server, tmp_path)
