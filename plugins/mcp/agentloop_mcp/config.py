"""The servers of a config, checked. No message here repeats a value, which may be secret."""

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    StringConstraints,
    ValidationError,
    model_validator,
)

from agentloop.errors import ConfigurationError, describe
from agentloop.record import Record
from agentloop.secret import scrub
from agentloop_mcp import config_files, dialects
from agentloop_mcp.placeholders import Placeholders

logger = logging.getLogger("agentloop.mcp")

Config = str | os.PathLike[str] | Mapping[str, Any]

_TRANSPORTS = {"streamablehttp": "http", "remote": None, "local": "stdio"}


def _number_as_text(value: object) -> object:
    return json.dumps(value) if isinstance(value, int | float) else value


def _transport(name: object) -> str | None:
    word = re.sub(r"[\s_-]", "", str(name)).lower()
    return _TRANSPORTS.get(word, word)


Word = Annotated[str, StringConstraints(strip_whitespace=True), BeforeValidator(_number_as_text)]
Location = Annotated[Word, AfterValidator(lambda path: os.path.expanduser(path.strip("\"'")))]


class OAuthConfig(Record):
    """How to sign in to a server. With no `client_id`, we register ourselves."""

    model_config = ConfigDict(extra="ignore", alias_generator=lambda name: name.replace("_", ""))

    enabled: bool = True
    client_id: Word = ""
    client_secret: Word = Field(default="", repr=False)
    client_metadata_url: Word = ""
    issuer: Word = ""
    scopes: list[Word] | None = None
    redirect_uri: Word = ""
    callback_port: int | None = None
    grant_type: Literal["authorization_code", "client_credentials"] = "authorization_code"

    @model_validator(mode="after")
    def _has_credentials(self) -> Self:
        if self.grant_type == "client_credentials" and not (self.client_id and self.client_secret):
            raise ValueError('client_credentials needs "clientId" and "clientSecret"')
        return self


class ServerConfig(Record):
    """One entry of the config, with its variables filled in."""

    model_config = ConfigDict(extra="ignore")

    type: Annotated[Literal["stdio", "http", "sse"] | None, BeforeValidator(_transport)] = None
    command: Location = ""
    args: list[Annotated[str, BeforeValidator(_number_as_text)]] = Field(default_factory=list)
    env: dict[Word, Word] = Field(default_factory=dict)
    cwd: Location = ""
    url: Word = ""
    headers: dict[Word, Word] = Field(default_factory=dict)
    includeTools: list[Word] | None = None  # noqa: N815
    excludeTools: list[Word] = Field(default_factory=list)  # noqa: N815
    resourceTools: bool = False  # noqa: N815
    optional: bool = False
    startup_timeout_sec: PositiveFloat | None = None
    tool_timeout_sec: PositiveFloat | None = None
    oauth: OAuthConfig = Field(default_factory=OAuthConfig)
    # opencode's switches for the whole config: patterns for SERVER_TOOL, of which the last counts.
    switches: dict[str, bool] = Field(default_factory=dict)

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

    def allows(self, tool: str, full_name: str) -> bool:
        """Whether the config lets this tool through."""
        included = self.includeTools is None or tool in self.includeTools
        switches = [on for pattern, on in self.switches.items() if fnmatchcase(full_name, pattern)]
        is_switched_on = switches[-1] if switches else True
        return included and tool not in self.excludeTools and is_switched_on

    def scrub(self, text: str) -> str:
        """Hide each value of this entry that may be a credential."""
        return scrub(text, self._secrets)

    @cached_property
    def _secrets(self) -> list[str]:
        values = [*self.args, *self.env.values(), *self.headers.values(), self.url]
        values.append(self.oauth.client_secret)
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


def read_config(config: Config, env: Mapping[str, str]) -> dict[str, ServerConfig]:
    """The servers that are switched on, by name."""
    if isinstance(config, str) and config.lstrip().startswith("{"):
        raise ConfigurationError("The MCP config must be a path or a mapping, not JSON text.")
    path = None if isinstance(config, Mapping) else Path(config).expanduser()
    source = f"The MCP config {path}" if path else "The MCP config"
    try:
        document = config_files.load(path) if path else config
        entries = config_files.entries_of(document)
    except ValueError as error:
        raise ConfigurationError(f"{source} {error}.") from None
    placeholders = Placeholders.of(document, path.absolute().parent if path else Path.cwd(), env)
    servers = {}
    for name, entry in entries.items():
        try:
            if not dialects.is_switched_on(entry):
                continue
            if dialects.is_zed_extension(entry):
                logger.warning("The MCP server %r is left out: only its editor can start it.", name)
                continue
            fields = dialects.translate(entry, placeholders)
            servers[name.strip()] = ServerConfig(**fields, switches=_switches(document))
        except ValueError as error:
            reason = describe(error) if isinstance(error, ValidationError) else str(error)
            reason = reason.replace("Value error, ", "")
            raise ConfigurationError(f"{source}, server {name!r}: {reason}.") from None
    return servers


def _switches(document: Any) -> dict[str, bool]:
    tools = config_files.at(document, "tools")
    pairs = tools.items() if isinstance(tools, Mapping) and "mcp" in document else ()
    return {pattern: on for pattern, on in pairs if isinstance(on, bool)}
