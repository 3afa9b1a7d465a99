"""Reads an editor's settings file, and finds the servers' entries in it."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentloop.record import Json

# Where each editor keeps its servers: Claude, Cursor and Gemini CLI; VS Code's mcp.json; Codex;
# Zed; VS Code's settings and opencode; opencode's first version.
_SECTIONS = (
    ("mcpServers",),
    ("servers",),
    ("mcp_servers",),
    ("context_servers",),
    ("mcp", "servers"),
    ("mcp",),
)
_EDITOR_FOLDERS = (".vscode", ".cursor", ".gemini", ".zed", ".codex", ".claude", ".opencode")

_STRING = r'("(?:\\.|[^"\\\n])*+"?)'
_COMMENT = re.compile(_STRING + r"|//.*|/\*[\s\S]*?(?:\*/|\Z)")
_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*[]}])")


def read_text(path: Path) -> str:
    """A file's text. The `ValueError` says what is wrong with the file, without its name."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise ValueError("is not Unicode text: save it as UTF-8") from None


def load(path: Path) -> Any:
    """The content of a JSON or TOML file."""
    text, language = read_text(path), "TOML" if path.suffix.lower() == ".toml" else "JSON"
    try:
        if language == "TOML":
            return tomllib.loads(text)
        # Editors allow comments and trailing commas. Blanks keep an error's position true.
        for extra in (_COMMENT, _LAST_COMMA):
            text = extra.sub(lambda found: found[1] or re.sub(".", " ", found[0]), text)
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid {language}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is given twice")
    return dict(pairs)


def project_of(folder: Path) -> Path:
    """The project that a config in this folder belongs to."""
    return folder.parent if folder.name in _EDITOR_FOLDERS else folder


def at(document: Any, *keys: str) -> Any:
    """The value under these keys, or None."""
    for key in keys:
        document = document.get(key) if isinstance(document, Mapping) else None
    return document


def entries_of(document: Any) -> Mapping[str, Mapping[str, Any]]:
    """Each server's entry, without those that the rest of the document switches off."""
    # Claude Code keeps each project's own servers in the user's file.
    project = at(document, "projects", str(Path.cwd()))
    section = _section(document, has_projects=at(document, "projects") is not None)
    if not _holds_entries(section):
        raise ValueError('must have the form {"mcpServers": {"NAME": {"command": ...}}}')
    entries = {**section, **(at(project, "mcpServers") or {})}
    # Gemini CLI names the servers to use, and those to skip, beside them.
    allowed = _names(at(document, "mcp", "allowed") or at(document, "allowMCPServers"))
    skipped = _names(at(document, "mcp", "excluded") or at(document, "excludeMCPServers"))
    skipped += _names(at(project, "disabledMcpServers"))
    return {
        name: entry
        for name, entry in entries.items()
        if name in (allowed or entries) and name not in skipped
    }


def _section(document: Any, has_projects: bool) -> Any:
    for keys in _SECTIONS:
        section = at(document, *keys)
        # At the top level, "mcp" may also be the name of one server.
        if section is not None and (keys != ("mcp",) or _holds_entries(section)):
            return section
    return {} if has_projects and not _holds_entries(document) else document


def _holds_entries(section: object) -> bool:
    return isinstance(section, Mapping) and all(isinstance(e, Mapping) for e in section.values())


def _names(value: object) -> list[str]:
    if isinstance(value, str):
        return [value]
    return value if isinstance(value, list) else []
