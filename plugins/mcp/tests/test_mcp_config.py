"""Configs as editors and people write them."""

import json
import traceback

import pytest
from agentloop_mcp import MCPServers
from agentloop_mcp.config import ServerConfig, read_config

from agentloop.errors import ConfigurationError

KEY = "canary-7f3a9c1e"
ENTRY = {"command": "run", "args": ["é // ,]", "8"], "env": {"K": KEY}}
CLEAN = json.dumps({"mcpServers": {"s": ENTRY}}, indent=2, ensure_ascii=False)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f'// my "servers\n{CLEAN} /* old:\n"x" */'.encode(),
        CLEAN.replace('"8"', "8, // port").encode(),
        CLEAN.replace('"run"', '" \\"run\\" "').replace(KEY, f" {KEY} ").encode(),
        CLEAN.replace('"mcpServers"', '"inputs": [], "servers"').encode(),
        CLEAN.replace('"s": {', '"off": {"disabled": true, "url": "${UNSET}"}, "s": {').encode(),
        json.dumps({"s": ENTRY | {"cwd": None, "timeout": 60, "note": "${UNSET}"}}).encode(),
        *(CLEAN.replace(KEY, form).encode() for form in ("${K}", "${env:K}", f"${{X:-{KEY}}}")),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "mcp.json").write_bytes(saved)
    assert read_config(path, {"K": KEY}) == {"s": ServerConfig(**ENTRY)}


@pytest.mark.parametrize("kind", ["http", "streamable-http", "streamableHttp"])
@pytest.mark.parametrize("key", ["url", "serverUrl", "httpUrl"])
def test_each_editors_words_for_http(kind, key):
    server = read_config({"s": {"type": kind, key: " http://127.0.0.1/mcp"}}, {})["s"]
    assert (server.type, server.url) == ("http", "http://127.0.0.1/mcp")


def test_the_workspace_is_the_folder_above_the_editors(tmp_path):
    (path := tmp_path / ".vscode" / "mcp.json").parent.mkdir()
    path.write_text(CLEAN.replace("run", "${workspaceFolder}/run"))
    assert read_config(path, {})["s"].command == f"{tmp_path}/run"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"run",', '"run"', "not valid JSON.*line 5"),
        ('"run"', '"C:\\Users"', r"Invalid \\escape"),
        ('"s": {', '"s": {}, "s": {', "'s' is given twice"),
        ('"mcpServers": {', '"mcpServers": {"a": 1,', "must have the form"),
        ('"command"', '"Command"', "'Command' is unknown: write 'command'"),
        ('"command"', '"program"', 'either "command" or "url"'),
        ('"command"', '"url"', "must begin with http"),
        ('"command"', '"type": "http", "command"', "goes with the type stdio"),
        ('"command"', '"type": "ws", "command"', "'stdio', 'http' or 'sse'"),
        ('"command"', '"disabled": "true", "command"', "true or false"),
        ('"command"', '"envFile": ".env", "command"', "envFile.*cannot be read"),
        ('"command"', '"sandboxEnabled": true, "command"', "not sandboxed"),
        ('"command"', f'"bearer_token_env_var": "{KEY}", "command"', "bearer_token_env_var"),
        ('"command"', f'"headers": {{"A": "{KEY}\\nB: c"}}, "command"', "printable ASCII"),
        ('"command"', f'"headers": "{KEY}", "command"', "headers: Input should be"),
        ("run", "${input:token}", r"'s'.*\$\{input:token\}"),
    ],
)
def test_a_mistake_is_named_and_no_key_is_shown(tmp_path, old, new, cause):
    (tmp_path / "mcp.json").write_text(CLEAN.replace(old, new), encoding="utf-8")
    with pytest.raises(ConfigurationError, match=cause) as caught:
        MCPServers(tmp_path / "mcp.json", env={"OTHER": KEY})
    below_us = caught.value.with_traceback(caught.tb.tb_next)
    report = traceback.TracebackException.from_exception(below_us, capture_locals=True)
    assert KEY not in "".join(report.format())


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigurationError, match=r"none\.json cannot be read: No such file"):
        MCPServers(tmp_path / "none.json")


def test_reprs_hold_no_values():
    assert KEY not in repr(vars(MCPServers({"s": ENTRY})))
