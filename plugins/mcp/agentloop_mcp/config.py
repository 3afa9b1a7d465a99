"""Reads the `mcpServers` JSON of editors. No message here repeats a value, which may be secret."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)

from agentloop.errors import ConfigurationError, describe
from agentloop.record import Json, Record
from agentloop.secret import scrub

Config = str | os.PathLike[str] | Mapping[str, Any]

# Other editors' words for our keys, and for our transports.
_KEYS = {
    "serverUrl": "url",
    "httpUrl": "url",
    "transport": "type",
    "transportType": "type",
    "disabledTools": "excludeTools",
}
_TRANSPORTS = {"streamablehttp": "http", "remote": "http", "local": "stdio"}

_STRING = r'("(?:\\.|[^"\\\n])*+"?)'
_COMMENT = re.compile(_STRING + r"|//.*|/\*[\s\S]*?(?:\*/|\Z)")
_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*[]}])")
_VARIABLE = re.compile(r"\$\{(?:env:)?((?:input:)?[\w-]+)(?::-([^{}]*))?\}")


def _spelled(value: object) -> object:
    return json.dumps(value) if isinstance(value, int | float) else value


def _transport(name: object) -> str:
    word = re.sub(r"[\s_-]", "", str(name)).lower()
    return _TRANSPORTS.get(word, word)


Word = Annotated[str, StringConstraints(strip_whitespace=True), BeforeValidator(_spelled)]
Location = Annotated[Word, AfterValidator(lambda path: os.path.expanduser(path.strip("\"'")))]


class Server(Record):
    """One entry of the config, with its variables filled in."""

    model_config = ConfigDict(extra="ignore")

    type: Annotated[Literal["stdio", "http", "sse"], BeforeValidator(_transport)] | None = None
    command: Location = ""
    args: list[Annotated[str, BeforeValidator(_spelled)]] = Field(default_factory=list)
    env: dict[Word, Word] = Field(default_factory=dict)
    cwd: Location = ""
    url: Word = ""
    headers: dict[Word, Word] = Field(default_factory=dict)
    includeTools: list[Word] | None = None  # noqa: N815
    excludeTools: list[Word] = Field(default_factory=list)  # noqa: N815

    @model_validator(mode="after")
    def _can_be_reached(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError('give either "command" or "url"')
        if self.type and (self.type == "stdio") != bool(self.command):
            raise ValueError('"command" goes with the type stdio, and "url" with http or sse')
        if self.url and not re.match(r"https?://[^/\s]", self.url, re.IGNORECASE):
            raise ValueError('"url" must begin with http:// or https:// and a host')
        if not all(re.fullmatch("[ -~]*", name + value) for name, value in self.headers.items()):
            raise ValueError('"headers" can hold only printable ASCII')
        return self

    def __repr_args__(self) -> tuple[()]:
        return ()

    def offers(self, tool: str) -> bool:
        """Whether the config lets this tool through."""
        included = self.includeTools is None or tool in self.includeTools
        return included and tool not in self.excludeTools

    def scrub(self, text: str) -> str:
        """Hide each value of this entry that may be a credential."""
        return scrub(text, self._secrets)

    @cached_property
    def _secrets(self) -> list[str]:
        values = [*self.args, *self.env.values(), *self.headers.values(), self.url]
        pieces = {piece for value in values for piece in _with_inner_values(value)}
        public = {p for p in pieces if re.fullmatch(r"--[a-z-]+", p) or os.path.exists(p)}
        return sorted(pieces - public, key=len, reverse=True)


def _with_inner_values(value: str) -> Iterator[str]:
    """A value, and the token in `Bearer T`, `--key=T`, `?key=T`, `//user:T@host` or `//host/T`."""
    yield value
    for found in re.finditer(r"""[\s=]["']?([^\s&"']+)|:([^:/@]+)@""", value):
        yield found[1] or found[2]
        yield unquote(found[1] or found[2])
    if url := re.match(r"https?://[^/]*(.*)", value, re.IGNORECASE):
        yield from re.findall(r"/([\w.~-]{16,})", url[1])


def read_config(config: Config, env: Mapping[str, str]) -> dict[str, Server]:
    """The servers that are switched on, by name."""
    if isinstance(config, Mapping):
        source, document, project = "The MCP config", config, Path.cwd()
    elif isinstance(config, str) and config.lstrip().startswith("{"):
        raise ConfigurationError("The MCP config must be a path or a mapping, not JSON text.")
    else:
        path = Path(config).expanduser()
        source, document, folder = f"The MCP config {path}", _load(path), path.absolute().parent
        project = folder.parent if folder.name in (".vscode", ".cursor") else folder
    variables = {"workspaceFolder": str(project), "userHome": os.path.expanduser("~"), **env}
    servers = {}
    for name, entry in _entries(document, source).items():
        try:
            if server := _server(entry, variables):
                servers[name.strip()] = server
        except ValueError as error:
            reason = describe(error) if isinstance(error, ValidationError) else str(error)
            reason = reason.removeprefix("Value error, ")
            raise ConfigurationError(f"{source}, server {name!r}: {reason}.") from None
    return servers


def _load(path: Path) -> Any:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
        # Editors allow comments and trailing commas. Blanks keep an error's position true.
        for extra in (_COMMENT, _LAST_COMMA):
            text = extra.sub(lambda found: found[1] or re.sub(".", " ", found[0]), text)
        return json.loads(text, object_pairs_hook=_without_repeats)
    except OSError as error:
        reason = f"cannot be read: {error.strerror}"
    except UnicodeError:
        reason = "is not Unicode text: save it as UTF-8"
    except (ValueError, RecursionError) as error:
        reason = f"is not valid JSON: {error}"
    raise ConfigurationError(f"The MCP config {path} {reason}.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is given twice")
    return dict(pairs)


def _entries(document: object, source: str) -> Mapping[str, Any]:
    if isinstance(document, Mapping):
        entries = document.get("mcpServers", document.get("servers", document))
        if isinstance(entries, Mapping) and all(isinstance(e, Mapping) for e in entries.values()):
            return entries
    raise ConfigurationError(
        f'{source} must have the form {{"mcpServers": {{"NAME": {{"command": ...}}}}}}.'
    )


def _server(entry: Mapping[str, Any], variables: Mapping[str, str]) -> Server | None:
    fields = {_KEYS.get(key, key): value for key, value in entry.items() if value is not None}
    switches = fields.pop("disabled", False), fields.pop("enabled", True)
    if not all(isinstance(switch, bool) for switch in switches):
        raise ValueError('"disabled" and "enabled" must be true or false, without quotes')
    if switches != (False, True):
        return None
    if "envFile" in fields:
        raise ValueError('"envFile" is not read: list the variables in "env", as "${NAME}"')
    # Editors add keys of their own, so only what looks like a slip is refused.
    known = [*Server.model_fields, *_KEYS, "disabled"]
    for key in fields.keys() - known:
        if meant := get_close_matches(key.strip().lower(), known, n=1, cutoff=0.8):
            raise ValueError(f"the key {key!r} is unknown: write {meant[0]!r}")
    used = {key: _filled(fields[key], variables) for key in fields.keys() & known}
    return Server.model_validate(used)


def _filled(value: Any, variables: Mapping[str, str]) -> Any:
    def look_up(found: re.Match[str]) -> str:
        name, default = found.groups()
        if default is None and name not in variables:
            raise ValueError(f"it uses ${{{name}}}, and no variable of that name is set")
        return variables.get(name) or default or ""

    if isinstance(value, Mapping):
        return {key: _filled(inner, variables) for key, inner in value.items() if inner is not None}
    if isinstance(value, list | tuple):
        return [_filled(inner, variables) for inner in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return _VARIABLE.sub(look_up, value) if isinstance(value, str) else value
