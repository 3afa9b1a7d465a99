"""Fills the placeholders that editors allow in a config. One that cannot be filled is an error.

What a placeholder is filled with is never searched for more, so a value may hold any text.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from agentloop_mcp.config_files import at, project_of, read_text

_PLACEHOLDER = re.compile(
    r"\$\{(?P<braced>(?:[^{}]|\$?\{[^{}]*\})+)\}"
    r"|\{(?P<source>env|file):(?P<key>[^{}]+)\}"
    r"|\$(?P<bare>[A-Za-z_]\w+)"
    r"|%(?P<percent>[A-Za-z_]\w{2,})%",
    re.ASCII,
)
_PROJECT = ("workspaceFolder", "workspaceRoot", "workspacePath", "CLAUDE_PROJECT_DIR")


@dataclass(frozen=True, repr=False)
class Placeholders:
    """The values of a config's variables, and the folder in which its relative paths start."""

    variables: Mapping[str, str]
    folder: Path

    @classmethod
    def of(cls, document: Any, folder: Path, env: Mapping[str, str]) -> Self:
        """The variables that editors define, and the defaults of VS Code's inputs, under `env`."""
        project = project_of(folder)
        variables = {
            **dict.fromkeys(_PROJECT, str(project)),
            **dict.fromkeys(("extensionPath", "CLAUDE_PLUGIN_ROOT"), str(folder)),
            **dict.fromkeys(("/", "pathSeparator"), os.sep),
            "workspaceFolderBasename": project.name,
            "userHome": os.path.expanduser("~"),
            "cwd": os.getcwd(),
        }
        inputs = at(document, "inputs") or at(document, "mcp", "inputs")
        for each in inputs if isinstance(inputs, list) else ():
            if isinstance(default := at(each, "default"), str):
                variables[f"input:{at(each, 'id')}"] = default
        return cls({**variables, **env}, folder)

    def overlaid(self, variables: Mapping[str, str]) -> Self:
        """With these variables too."""
        return replace(self, variables={**self.variables, **variables})

    def fill(self, value: Any) -> Any:
        """A JSON value with each text in it filled. Null counts as absent."""
        if isinstance(value, Mapping):
            return {key: self.fill(inner) for key, inner in value.items() if inner is not None}
        if isinstance(value, list | tuple):
            return [self.fill(inner) for inner in value]
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return _PLACEHOLDER.sub(self._value_of, value) if isinstance(value, str) else value

    def fill_script(self, script: str) -> tuple[str, dict[str, str]]:
        """A shell's script, and the variables to start the shell with.

        `$NAME` is the shell's own syntax. Left to the shell, a value cannot become a command.
        """
        passed = {}

        def fill(found: re.Match[str]) -> str:
            if (name := found["bare"]) in self.variables:
                passed[name] = self.variables[name]
            return found[0] if name else self._value_of(found)

        return _PLACEHOLDER.sub(fill, script), passed

    def require(self, name: str, written: str) -> str:
        """The value of a variable that must be set."""
        if name not in self.variables:
            raise ValueError(f"it uses {written}, and no variable of that name is set")
        return self.variables[name]

    def _value_of(self, found: re.Match[str]) -> str:
        if found["braced"]:
            name, has_default, default = re.sub(r"^env[:.]", "", found["braced"]).partition(":-")
            if has_default:
                return self.variables.get(name) or str(self.fill(default))
            return self.require(name, f"${{{name}}}")
        if found["source"] == "file":
            try:
                return read_text(self.folder / os.path.expanduser(found["key"])).strip()
            except ValueError as error:
                raise ValueError(f"the file of {found[0]} {error}") from None
        name = found["key"] or found["bare"] or found["percent"]
        if name in self.variables or found["key"] or _is_meant_as_variable(found, name):
            return self.require(name, found[0])
        return found[0]


def _is_meant_as_variable(found: re.Match[str], name: str) -> bool:
    """Without braces it may also be a piece of a password, of a query or of an escaped URL."""
    before = found.string[max(0, found.start() - 1) : found.start()]
    is_escape = found["percent"] and re.match(r"[0-9A-F]{2}(?![A-Z]*_)", name)
    return name.isupper() and not is_escape and before in ("", *" =:/@,;\"'")
