"""Each editor's config, read as its author meant it."""

import json
import os
from pathlib import Path

import pytest
from agentloop_mcp.config import ServerConfig, read_config

from agentloop.errors import ConfigurationError

URL = "http://127.0.0.1/mcp"
PROGRAM = {"command": "run", "args": ["-v"], "env": {"KEY": "k1"}}
REMOTE = {"url": URL, "headers": {"Authorization": "Bearer k1"}}

FILES = {
    ".vscode/mcp.json": {
        "inputs": [{"id": "flag", "type": "promptString", "default": "-v"}],
        "servers": {
            "p": {
                "command": "run",
                "args": ["${input:flag}"],
                "envFile": "${workspaceFolder}/.env",
            },
            "r": {"url": URL, "headers": {"Authorization": "Bearer ${env:TOKEN}"}},
        },
    },
    ".vscode/settings.json": {"editor.tabSize": 2, "mcp": {"servers": {"p": PROGRAM, "r": REMOTE}}},
    ".cursor/mcp.json": {
        "mcpServers": {"p": {"command": "run", "args": ["-v"], "envFile": ".env"}, "r": REMOTE}
    },
    ".gemini/settings.json": {
        "mcp": {"excluded": ["off"]},
        "mcpServers": {
            "p": PROGRAM | {"env": {"KEY": "$TOKEN"}, "trust": True, "timeout": 5000},
            "r": {"url": URL, "headers": {"Authorization": "Bearer %TOKEN%"}},
            "off": {"url": "$UNSET"},
        },
    },
    ".zed/settings.json": {
        "theme": "One Dark",
        "context_servers": {
            "p": {"command": {"path": "run", "args": ["-v"], "env": {"KEY": "k1"}}, "settings": {}},
            "r": REMOTE | {"source": "custom", "enabled": True},
            "extension": {"settings": {"token": "t"}},
        },
    },
    "opencode.json": {
        "$schema": "config.json",
        "mcp": {
            "p": {"command": ["run", "-v"], "environment": {"KEY": "{env:TOKEN}"}},
            "r": {"type": "remote", "url": URL, "headers": {"Authorization": "Bearer {file:key}"}},
        },
    },
    ".codex/config.toml": f"""
        model = "m"
        [mcp_servers.p]
        command = "run"
        args = ["-v"]
        env_vars = ["KEY", "UNSET"]
        [mcp_servers.r]
        url = "{URL}"
        bearer_token_env_var = "TOKEN"
        env_http_headers = {{ X-Team = "UNSET" }}
    """,
}


@pytest.mark.parametrize("name", FILES)
def test_every_editor_means_the_same_two_servers(tmp_path, name):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text(FILES[name] if name.endswith("toml") else json.dumps(FILES[name]))
    (tmp_path / ".env").write_text('# keys\r\nexport KEY="k1"\r\n', encoding="utf-8-sig")
    (tmp_path / "key").write_text("k1\n")
    servers = read_config(path, {"TOKEN": "k1", "KEY": "k1"})
    assert servers == {"p": ServerConfig(**PROGRAM), "r": ServerConfig(**REMOTE)}


def test_claudes_user_file_adds_the_current_projects_servers():
    own = {"mcpServers": {"r": REMOTE}, "disabledMcpServers": ["off"]}
    projects = {str(Path.cwd()): own, "/other": {"mcpServers": {"x": PROGRAM}}}
    document = {
        "numStartups": 3,
        "mcpServers": {"p": PROGRAM, "off": PROGRAM},
        "projects": projects,
    }
    assert list(read_config(document, {})) == ["p", "r"]


def test_opencodes_switches_hide_tools():
    document = {"mcp": {"git": PROGRAM}, "tools": {"git_*": False, "git_log": True}}
    server = read_config(document, {})["git"]
    assert [server.allows(name, f"git_{name}") for name in ("push", "log")] == [False, True]


def test_codexs_settings_carry_over():
    entry = {"enabled_tools": ["a"], "disabled_tools": ["b"], "required": False}
    server = read_config({"mcp_servers": {"s": REMOTE | entry | {"tool_timeout_sec": 9}}}, {})["s"]
    assert (server.includeTools, server.excludeTools) == (["a"], ["b"])
    assert (server.optional, server.tool_timeout_sec) == (True, 9)


@pytest.mark.parametrize(
    "entry",
    [
        {"oauth": {"clientId": "c", "clientSecret": "${TOKEN}", "scope": "a b"}},
        {"auth": {"CLIENT_ID": "c", "CLIENT_SECRET": "${env:TOKEN}", "scopes": ["a", "b"]}},
        {"oauth": {"client_id": "c", "client_secret": "$TOKEN"}, "scopes": ["a", "b"]},
    ],
)
def test_each_editors_words_for_a_registered_client(entry):
    oauth = read_config({"s": {"url": URL, **entry}}, {"TOKEN": "k1"})["s"].oauth
    assert (oauth.client_id, oauth.client_secret, oauth.scopes) == ("c", "k1", ["a", "b"])


def argument(written, **entry):
    config = {"s": {"command": "run", "args": [written], **entry}}
    return read_config(config, {"TOKEN": "k1", "ODD": "$TOKEN ${X}"})["s"].args[0]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("--key=$TOKEN/a_$TOKEN", "--key=k1/a_k1"),
        ("${UNSET:-${TOKEN}}", "k1"),
        ("${ODD}", "$TOKEN ${X}"),
        ("a${/}b", f"a{os.sep}b"),
        ("Authorization:${OWN}", "Authorization:Bearer k1"),
        *((same, same) for same in ("pa$WORD", "$5 $ref ^a$", "a=%C3%A9%E2A%20", '{"env": 1}')),
    ],
)
def test_placeholders_are_filled_once_and_other_text_stays(written, expected):
    assert argument(written, env={"OWN": "Bearer ${TOKEN}"}) == expected


@pytest.mark.parametrize(
    "written",
    ["$UNSET", "%DB_URL%", "{env:unset}", "{file:none}", "${config:a.b}", "${{ secrets.A }}"],
)
def test_no_placeholder_is_passed_on_unfilled(written):
    with pytest.raises(ConfigurationError) as caught:
        argument(f"--key={written}")
    assert written in str(caught.value)


def test_a_shells_script_gets_its_variables_and_is_not_rewritten():
    entry = {"command": "/bin/bash", "args": ["-lc", 'A=1; run "$TOKEN" $LOCAL']}
    server = read_config({"s": entry}, {"TOKEN": "a; b", "OTHER": "c"})["s"]
    assert (server.args, server.env) == (entry["args"], {"TOKEN": "a; b"})
