"""Installs the programs that tests need from conda-forge, on first use."""

import os
import shutil
import subprocess
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "agentloop-tests"


def installed(package, cache=CACHE):
    """The folder of the programs of a package, which may name a version or a build."""
    prefix = cache / package.partition("=")[0]
    if not (done := prefix / "installed").exists():
        assert shutil.which("micromamba"), f"Put micromamba on PATH, to install {package}."
        shutil.rmtree(prefix, ignore_errors=True)  # an interrupted install
        channel = ["--override-channels", "-c", "conda-forge"]
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, *channel, package], check=True)
        done.touch()
    return prefix / "bin"


def node_environment():
    return os.environ | {"PATH": f"{installed('nodejs=24')}{os.pathsep}{os.environ['PATH']}"}
