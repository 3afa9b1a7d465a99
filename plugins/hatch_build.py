"""Writes the extras of agentloop-core, so that none of our packages is sought on a registry.

Built in a checkout, an extra points at the folders beside this file. An sdist, and any wheel
made from it, pins the same version instead.
"""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface


def _project(folder: Path) -> dict[str, Any]:
    return tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))


def _extras(root: Path, *, pinned: bool) -> dict[str, list[str]]:
    config = _project(root)

    def requirement(entry: str) -> str:
        folder = root / "plugins" / entry.partition("[")[0]
        if pinned or not folder.is_dir():
            return f"agentloop-{entry}=={config['project']['version']}"
        return f"agentloop-{entry} @ {folder.as_uri()}"

    table = config["tool"]["agentloop"]["extras"]
    return {extra: [requirement(entry) for entry in entries] for extra, entries in table.items()}


class Extras(MetadataHookInterface):
    """Fills in the extras."""

    def update(self, metadata: dict[str, Any]) -> None:
        """Point at the plugins' folders, where they are there."""
        metadata["optional-dependencies"] = _extras(Path(self.root), pinned=False)


class PinnedExtras(BuildHookInterface[Any]):
    """Keeps this machine's paths out of an sdist, whose metadata is final."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Replace the folders by versions."""
        self.metadata.core.optional_dependencies.update(_extras(Path(self.root), pinned=True))
