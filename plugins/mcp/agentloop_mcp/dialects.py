"""Translates a server's entry from any editor's format into ours, with its placeholders filled."""

import io
import os
import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from dotenv import dotenv_values

from agentloop.record import Json
from agentloop_mcp.config_files import at, project_of, read_text
from agentloop_mcp.placeholders import Placeholders

_KEYS = {
    "serverUrl": "url",
    "httpUrl": "url",
    "transport": "type",
    "transportType": "type",
    "environment": "env",
    "env_file": "envFile",
    "http_headers": "headers",
    "enabled_tools": "includeTools",
    "disabledTools": "excludeTools",
    "disabled_tools": "excludeTools",
}
_COPIED = (
    *("type", "command", "cwd", "url", "headers", "includeTools", "excludeTools"),
    *("optional", "resourceTools", "startup_timeout_sec", "tool_timeout_sec"),
)
_KNOWN = (*_KEYS, *_COPIED, "args", "env", "envFile", "env_vars", "env_http_headers")
_KNOWN += ("bearer_token_env_var", "disabled", "enabled", "oauth", "auth", "options", "tools")
# Without these a server would run unguarded, or be reached without its credentials.
_UNSUPPORTED = {
    "sandboxEnabled": "servers are not sandboxed here, so remove it if you trust this one",
    "headersHelper": 'no program is run for headers, so give them in "headers"',
    "http_headers_helper": 'no program is run for headers, so give them in "http_headers"',
}
_SHELL = re.compile(r"(?:^|[/\\])(?:ba|z|da|k)?sh(?:\.exe)?$")


def is_switched_on(entry: Mapping[str, Any]) -> bool:
    """Editors say it both ways."""
    disabled, enabled = entry.get("disabled"), entry.get("enabled")
    if not all(isinstance(switch, bool | None) for switch in (disabled, enabled)):
        raise ValueError('"disabled" and "enabled" must be true or false, without quotes')
    return not disabled and enabled is not False


def is_zed_extension(entry: Mapping[str, Any]) -> bool:
    """Only Zed knows how to start such a server."""
    is_marked = entry.get("source") == "extension" or "settings" in entry
    return is_marked and not (entry.get("command") or entry.get("url"))


def translate(entry: Mapping[str, Any], placeholders: Placeholders) -> Json:
    """The fields of a `ServerConfig`."""
    given = _normalized(entry)
    env = _environment(given, placeholders)
    # Bridges such as mcp-remote are given arguments that name the entry's own variables.
    placeholders = placeholders.overlaid({k: v for k, v in env.items() if isinstance(v, str)})
    fields: Json = placeholders.fill({key: given[key] for key in _COPIED if key in given})
    fields["args"], passed = _arguments(given, placeholders)
    fields["env"] = {**passed, **env}
    if headers := _headers_from_variables(given, placeholders):
        fields["headers"] = {**_typed(fields, "headers", Mapping), **headers}
    fields["oauth"] = placeholders.fill(_oauth(given))
    return fields


def _normalized(entry: Mapping[str, Any]) -> Json:
    given = {_KEYS.get(key, key): value for key, value in entry.items() if value is not None}
    for key, advice in _UNSUPPORTED.items():
        if given.get(key):
            raise ValueError(f'"{key}" is not supported: {advice}')
    # Editors add keys of their own, so only what looks like a typo is refused.
    for key in given.keys() - _KNOWN:
        if meant := get_close_matches(key.strip().lower(), _KNOWN, n=1, cutoff=0.8):
            raise ValueError(f"the key {key!r} is unknown: write {meant[0]!r}")
    command = given.get("command")
    if isinstance(command, Mapping):  # Zed
        given |= {key: command[key] for key in ("args", "env") if command.get(key)}
        given["command"] = command.get("path")
    elif isinstance(command, list | tuple) and command:  # opencode
        given |= {"command": command[0], "args": [*command[1:], *_typed(given, "args", list)]}
    if entry.get("httpUrl"):  # Gemini CLI prefers it to "url"
        given = {"type": "http", **given, "url": entry["httpUrl"]}
    if isinstance(tools := given.get("tools"), list) and "*" not in tools:  # Copilot
        given.setdefault("includeTools", tools)
    if isinstance(given.get("required"), bool):  # Codex
        given.setdefault("optional", not given["required"])
    return given


def _typed(given: Json, key: str, shape: type) -> Any:
    value = given.get(key, [] if shape is list else {})
    if not isinstance(list(value) if isinstance(value, tuple) else value, shape):
        raise ValueError(f'"{key}" must be {"a list" if shape is list else "an object"}')
    return value


def _environment(given: Json, placeholders: Placeholders) -> Json:
    env: Json = {}
    for each in _typed(given, "env_vars", list):  # Codex passes these on, if they are set
        if (name := str(at(each, "name") or each)) in placeholders.variables:
            env[name] = placeholders.variables[name]
    if "envFile" in given:
        written = os.path.expanduser(str(placeholders.fill(given["envFile"])).strip())
        path = project_of(placeholders.folder) / written
        try:
            text = read_text(path)
        except ValueError as error:
            raise ValueError(f'its "envFile" {path} {error}') from None
        values = dotenv_values(stream=io.StringIO(text, newline=None), interpolate=False)
        for name, value in values.items():
            if value is not None:
                env[name] = placeholders.overlaid(env).fill(value) if "${" in value else value
    filled: Json = placeholders.overlaid(env).fill(_typed(given, "env", Mapping))
    return env | filled


def _arguments(given: Json, placeholders: Placeholders) -> tuple[list[Any], dict[str, str]]:
    """The arguments, and the variables that a shell's script among them needs."""
    arguments, previous = [], ""
    passed: dict[str, str] = {}
    is_shell = _SHELL.search(str(given.get("command")))
    for argument in _typed(given, "args", list):
        if is_shell and isinstance(argument, str) and re.fullmatch("-[a-z]*c", previous):
            script, passed = placeholders.fill_script(argument)
            arguments.append(script)
        else:
            arguments.append(placeholders.fill(argument))
        previous = str(argument)
    return arguments, passed


def _headers_from_variables(given: Json, placeholders: Placeholders) -> dict[str, str]:
    """Codex names the variables that hold headers, and leaves out those that are not set."""
    named = _typed(given, "env_http_headers", Mapping).items()
    headers = {header: placeholders.variables.get(str(name), "") for header, name in named}
    if name := given.get("bearer_token_env_var"):
        # The name is not repeated, because people put the token itself here by mistake.
        token = placeholders.require(str(name), '"bearer_token_env_var"')
        headers["Authorization"] = f"Bearer {token.strip()}"
    return {header: value for header, value in headers.items() if value}


def _oauth(given: Json) -> Any:
    """Editors spell the same settings as clientId, client_id and CLIENT_ID."""
    oauth = given.get("oauth", given["auth"] if isinstance(given.get("auth"), Mapping) else True)
    if isinstance(oauth, bool):
        oauth = {"enabled": oauth}
    if not isinstance(oauth, Mapping):
        return oauth
    settings = {str(key).replace("_", "").lower(): value for key, value in oauth.items()}
    scopes = settings.get("scopes") or settings.get("scope") or given.get("scopes")
    return settings | {"scopes": scopes.split() if isinstance(scopes, str) else scopes}
