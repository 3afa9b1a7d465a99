"""Every client scenario of the official conformance suite, at each protocol version that it has."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from programs import CACHE, node_environment

pytestmark = [pytest.mark.mcp, pytest.mark.timeout(1800)]

VERSION = "0.2.0-alpha.12"
HERE = Path(__file__).with_name("conformance")
GUIDE = Path(__file__).parents[3] / "docs" / "guides" / "mcp.md"


@pytest.fixture(scope="module")
def suite():
    """Runs the suite's command. Node and the suite are installed on first use."""
    folder, environment = CACHE / f"mcp-conformance-{VERSION}", node_environment()
    program = folder / "node_modules/@modelcontextprotocol/conformance/dist/index.js"
    if not program.exists():
        install = [
            "npm",
            "install",
            "--prefix",
            folder,
            f"@modelcontextprotocol/conformance@{VERSION}",
        ]
        quietly = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
        subprocess.run([*install, *quietly], env=environment, check=True)

    def run(*words, **variables):
        command = ["node", "-r", HERE / "loopback.cjs", program, *words]
        env = environment | variables
        return subprocess.run(command, env=env, capture_output=True, text=True, check=False)

    return run


def problems_of(suite, scenario, version, folder):
    """What keeps a scenario from passing. A warning does, and so does a run that checks nothing."""
    client = shlex.join([sys.executable, str(HERE / "client.py")])
    words = ["client", "--command", client, "--scenario", scenario, "--timeout", "90000"]
    words += [] if version == "extension" else ["--spec-version", version]
    done = suite(*words, "--output-dir", folder, AGENTLOOP_HOME=str(folder / "data"))
    checks = [c for file in folder.rglob("checks.json") for c in json.loads(file.read_text())]
    failed = [c["id"] for c in checks if c["status"] in ("FAILURE", "WARNING")]
    passed = [c for c in checks if c["status"] == "SUCCESS" and "wire-schema" not in c["id"]]
    return f"{failed}\n{done.stderr[-2000:]}" if done.returncode or failed or not passed else ""


def test_only_the_scenarios_that_the_guide_lists_do_not_pass(suite, tmp_path):
    listed = re.findall(r"^ +- (\S+) \[(.*)\]$", suite("list", "--client").stdout, re.MULTILINE)
    assert len(listed) == 48
    section = GUIDE.read_text(encoding="utf-8").partition("## Conformance")[2]
    cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
    excused, failures = set(re.findall("`(.*?)`", cells)), {}
    for scenario, versions in listed:
        for version in versions.split(","):
            if problems := problems_of(suite, scenario, version, tmp_path / version / scenario):
                failures[scenario] = f"{scenario} at {version}: {problems}"
    assert set(failures) == excused, "\n".join(failures[s] for s in failures.keys() - excused)
