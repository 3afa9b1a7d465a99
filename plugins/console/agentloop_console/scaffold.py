"""Writes a plugin's package: a copy of `template/`, with a new name in place of "acme"."""

import json
import re
import shlex
from collections import defaultdict
from importlib.metadata import Distribution, distribution, distributions
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from agentloop import discovery
from agentloop.errors import ConfigurationError
from agentloop_console.terminal import say

TEMPLATE = Path(__file__).with_name("template")


class Template(NamedTuple):
    """What the `pyproject.toml` of one kind of plugin says."""

    group: discovery.Kind
    entry: str
    dependencies: tuple[str, ...] = ()


TEMPLATES = {
    "provider": Template("providers", "build"),
    "hosted-tool": Template("hosted_tools", "hosted_tool"),
    "observer": Template("hooks", "AcmeObserver"),
    "store": Template("stores", "from_url", ("filelock>=3.16",)),
}


def new_plugin(*, kind: str, name: str) -> None:
    """Write a package of one of the kinds in `TEMPLATES`."""
    name = name.strip().lower().replace("_", "-").removeprefix("agentloop-")
    folder = Path(f"agentloop-{name}")
    template, core = TEMPLATES[kind], distribution(discovery.CORE)
    _check(name, folder, template.group, core)
    snake, camel = name.replace("-", "_"), name.title().replace("-", "")
    install = shlex.join(["pip", "install", *_source_of(core), "-e", ".[test]"])
    words = {
        "agentloop_acme": f"agentloop_{snake}",
        "acme": name,
        "Acme": camel,
        "ACME": snake.upper(),
        "CORE_SERIES": ".".join(core.version.split(".")[:2]),
        "INSTALL_COMMAND": install,
        "PLUGIN_DEPENDENCIES": ", ".join(map(json.dumps, template.dependencies)),
        "PLUGIN_ENTRY": template.entry.replace("Acme", camel),
        "PLUGIN_GROUP": template.group,
        "PLUGIN_KIND": kind.replace("-", " "),
    }

    def renamed(text: str) -> str:
        return re.sub("|".join(words), lambda found: words[found[0]], text)

    for path, text in _files(kind).items():
        target = folder / renamed(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(renamed(text), "utf-8")
    say(f"Wrote {folder}/. Next:\n\n  cd {folder}\n  {install}\n  pytest")


def _files(kind: str) -> dict[str, str]:
    """Each file's path and text. A kind's file continues the common one of the same name."""
    files: defaultdict[str, str] = defaultdict(str)
    for root in TEMPLATE / "common", TEMPLATE / kind:
        for source in root.rglob("*"):
            path = source.relative_to(root)
            if source.is_file() and not any(part.startswith((".", "__pyc")) for part in path.parts):
                # The suffix hides a file from the tools that look through our own project.
                files[str(path).removesuffix(".in")] += source.read_text("utf-8")
    return files


def _source_of(core: Distribution) -> list[str]:
    """The arguments with which pip gets this core again, from the record that its installer left.

    The core is on no registry, so its bare name would fetch a stranger's package.
    """
    record = core.read_text("direct_url.json")
    if record is None:
        # It came by name, from a folder of wheels or a private index, and pip does not note which.
        return ["--find-links", "FOLDER_OF_WHEELS", f"{discovery.CORE}=={core.version}"]
    origin = json.loads(record)
    # Installers leave out a password, but not a token in the query, and a README gets published.
    url = origin["url"].removesuffix(f"?{urlsplit(origin['url']).query}")
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if "subdirectory" in origin:
        url += f"#subdirectory={origin['subdirectory']}"
    return ["-e", url] if origin.get("dir_info", {}).get("editable") else [url]


def _check(name: str, folder: Path, group: discovery.Kind, core: Distribution) -> None:
    # One letter before "://" is read as a drive, so it could not name a store.
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name) or not 2 <= len(name) <= 30:
        raise ConfigurationError(
            f"{name!r} cannot name a plugin: start with a letter, and use 2 to 30 ASCII "
            "letters, digits and hyphens."
        )
    if folder.exists():
        raise ConfigurationError(f"{folder} exists already: move it, or choose another name.")
    taken = [entry.name.lower().replace("_", "-") for entry in discovery.installed(group)]
    if name in taken or any(distributions(name=folder.name)):
        raise ConfigurationError(f"An installed package uses the name {name}: choose another.")
    if name in core.metadata.get_all("Provides-Extra", ()):
        raise ConfigurationError(f"{name} is one of agentloop's own extras: choose another name.")
