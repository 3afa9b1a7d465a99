"""Installs the project as users do: with plain pip, into new environments, outside the checkout."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
from agentloop_console.scaffold import TEMPLATES
from agentloop_openai.testing import chat_reply
from scenes import chat_env

from agentloop.testing import call

ROOT = Path(__file__).parents[1]
CORE = tomllib.loads((ROOT / "pyproject.toml").read_text())
VERSION, EXTRAS = CORE["project"]["version"], CORE["tool"]["agentloop"]["extras"]
PLUGINS = {
    path.parent.name: tomllib.loads(path.read_text())["project"]
    for path in sorted(ROOT.glob("plugins/*/pyproject.toml"))
}
PROGRAM = """
import os
from agentloop import Agent

def add(a: int, b: int) -> int:
    return a + b

with Agent.from_env(os.environ, [add]) as agent:
    print(agent.run("2+3?"))
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment(folder, *requirements):
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", *requirements, cwd=folder)
    run(folder / "venv/bin/pip", "check")
    return folder / "venv/bin"


def check_agent(scripts, server):
    server.add(chat_reply(call("add", a=2, b=3)), chat_reply("Five."))
    assert run(scripts / "python", "-c", PROGRAM, env=chat_env(server), cwd=scripts) == "Five.\n"
    assert server.requests[-1].json["messages"][-1]["content"] == "5"


@pytest.mark.parametrize("name", PLUGINS)
def test_a_plugin_has_its_files_and_pins_our_packages_to_one_version(name):
    project, folder = PLUGINS[name], ROOT / "plugins" / name
    assert (project["name"], project["version"]) == (f"agentloop-{name}", VERSION)
    assert all((folder / p).exists() for p in ("README.md", "tests", f"agentloop_{name}/py.typed"))
    ours = [each for each in project["dependencies"] if each.startswith("agentloop")]
    assert f"agentloop-core=={VERSION}" in ours
    assert all(each.endswith(f"=={VERSION}") for each in ours)


def test_each_extra_brings_every_plugin_that_its_plugins_need():
    folders = {extra: {e.partition("[")[0] for e in entries} for extra, entries in EXTRAS.items()}
    assert folders["all"] == set(PLUGINS) - {"local"}
    assert all(name in folders[name] for name in PLUGINS)
    for included in folders.values():
        needs = [each for name in included for each in PLUGINS[name]["dependencies"]]
        ours = {n.partition("=")[0].removeprefix("agentloop-") for n in needs if "agentloop" in n}
        assert ours <= included | {"core"}


def modules_imported_by(source):
    for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                path = ROOT / name.replace(".", "/")
                if name.islower() and (path.is_dir() or path.with_suffix(".py").exists()):
                    yield name


@pytest.mark.parametrize("name", PLUGINS)
def test_a_plugin_imports_only_those_modules_of_the_core_that_the_reference_names(name):
    page = (ROOT / "docs/reference/api.md").read_text(encoding="utf-8")
    package = ROOT / "plugins" / name / f"agentloop_{name}"
    sources = [*package.rglob("*.py"), *package.rglob("*.py.in")]
    imported = {module for source in sources for module in modules_imported_by(source)}
    from_core = {module for module in imported if module.partition(".")[0] == "agentloop"}
    assert from_core
    assert from_core <= set(re.findall(r"^### `(.+)`$", page, re.MULTILINE))


@pytest.mark.packaging
@pytest.mark.timeout(900)
def test_an_extra_installs_from_a_git_url(tmp_path, server):
    url = f"git+file://localhost{ROOT}"
    scripts = environment(tmp_path, f"agentloop-core[openai-compat] @ {url}")
    check_agent(scripts, server)
    installed = run(scripts / "pip", "list", "--format=freeze").splitlines()
    assert not [line for line in installed if line.startswith(("openai", "anthropic"))]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Every package as an sdist, and as a wheel made from that sdist."""
    folder = tmp_path_factory.mktemp("dist")
    for source in (ROOT, *(ROOT / "plugins" / name for name in PLUGINS)):
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source)
    return folder


@pytest.mark.packaging
def test_every_package_builds_passes_twine_and_holds_no_path(built):
    files = sorted(built.iterdir())
    assert len(files) == 2 * (len(PLUGINS) + 1)
    run(sys.executable, "-m", "twine", "check", "--strict", *files)
    with zipfile.ZipFile(next(built.glob("agentloop_core*.whl"))) as wheel:
        from_wheel = wheel.read(f"agentloop_core-{VERSION}.dist-info/METADATA").decode()
    with tarfile.open(next(built.glob("agentloop_core*.tar.gz"))) as sdist:
        from_sdist = sdist.extractfile(f"agentloop_core-{VERSION}/PKG-INFO").read().decode()
    for metadata in (from_wheel, from_sdist):
        assert f"agentloop-vllm=={VERSION}" in metadata
        assert "file://" not in metadata


@pytest.mark.packaging
@pytest.mark.timeout(900)
def test_everything_installs_from_the_wheels(built, tmp_path, server):
    scripts = environment(tmp_path, "--find-links", built, f"agentloop-core[all]=={VERSION}")
    check_agent(scripts, server)
    listing = run(scripts / "agentloop", "plugins", env={"HOME": os.fspath(tmp_path)}, cwd=tmp_path)
    assert all(name in listing for name in ("anthropic", "modal", "web_search", "otel", "jsonl"))


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    """A package of each kind, written by an agentloop that was installed from a git URL."""
    folder = tmp_path_factory.mktemp("author")
    scripts = environment(folder, f"agentloop-core[console] @ git+file://localhost{ROOT}")
    for kind in TEMPLATES:
        run(scripts / "agentloop", "new-plugin", kind, f"my-{kind}", cwd=folder)
    return {kind: folder / f"agentloop-my-{kind}" for kind in TEMPLATES}


@pytest.mark.packaging
@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_generated_package_installs_with_one_command_and_passes_its_tests(
    generated, kind, tmp_path
):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    scripts, package = tmp_path / "venv/bin", generated[kind]
    [command] = re.findall(r"^pip install .*", (package / "README.md").read_text(), re.MULTILINE)
    env = os.environ | {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}"}
    run("sh", "-c", command, cwd=package, env=env)
    report = run(scripts / "pytest", "-q", "-W", "error", cwd=package)
    assert re.search(r"^\d+ passed in ", report, re.MULTILINE), report


def core_numbered(version, folder):
    """The source of this core, under another version."""
    shutil.copytree(ROOT / "agentloop", folder / "agentloop")
    (folder / "plugins").mkdir()
    for name in "README.md", "plugins/hatch_build.py":
        shutil.copy(ROOT / name, folder / name)
    project = (ROOT / "pyproject.toml").read_text()
    (folder / "pyproject.toml").write_text(project.replace(VERSION, version))
    return folder


@pytest.mark.packaging
@pytest.mark.timeout(900)
def test_generated_packages_work_with_the_next_patch_and_are_refused_by_the_next_series(
    generated, tmp_path, server
):
    major, minor, patch = map(int, VERSION.partition("+")[0].split("."))
    next_patch, next_series = f"{major}.{minor}.{patch + 1}+git", f"{major}.{minor + 1}.0+git"
    scripts = environment(tmp_path, core_numbered(next_patch, tmp_path / "a"), *generated.values())
    env = {"MY_PROVIDER_BASE_URL": server.url, "MY_PROVIDER_API_KEY": "k", "MY_PROVIDER_MODEL": "m"}
    server.add(chat_reply("Five."))
    assert run(scripts / "python", "-c", PROGRAM, env=env, cwd=scripts) == "Five.\n"

    run(scripts / "pip", "install", core_numbered(next_series, tmp_path / "b"))
    command = [scripts / "python", "-c", PROGRAM]
    refused = subprocess.run(command, env=env, cwd=scripts, capture_output=True, text=True)
    assert f"works with agentloop-core {major}.{minor}, but {next_series} is" in refused.stderr
    assert len(server.requests) == 1
