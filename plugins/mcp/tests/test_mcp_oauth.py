"""Signing in, against one loopback server that is both the MCP server and its issuer."""

import asyncio
import json
import logging
import os
import stat
import subprocess
import sys
import time
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx
import pytest
from agentloop_mcp import MCPServers, ServerUnavailable, sign_in, sign_out
from mcp.client.oauth import BearerAuth

from agentloop.errors import ConfigurationError
from agentloop.testing import Reply

pytestmark = pytest.mark.lengthy

HELLO = {
    "protocolVersion": "2025-06-18",
    "capabilities": {"tools": {}},
    "serverInfo": {"name": "s", "version": "1"},
}


class Issuer:
    def __init__(self, url):
        self.url, self.token, self.grants = url, "none yet", []
        self.config = {"s": {"url": f"{url}/mcp"}}

    def __call__(self, request):
        path = urlsplit(request.path)
        if path.path == "/mcp":
            return self.mcp(request)
        if "protected-resource" in path.path:
            return Reply({"resource": f"{self.url}/mcp", "authorization_servers": [self.url]})
        if "authorization-server" in path.path:
            names = ("authorization", "token", "registration")
            endpoints = {f"{name}_endpoint": f"{self.url}/{name}" for name in names}
            able = {
                "response_types_supported": ["code"],
                "code_challenge_methods_supported": ["S256"],
            }
            return Reply({"issuer": self.url, **endpoints, **able})
        if path.path == "/registration":
            return Reply({**request.json, "client_id": "registered"}, 201)
        if path.path == "/authorization":
            query = dict(parse_qsl(path.query))
            back = f"{query['redirect_uri']}?{urlencode({'code': 'c', 'state': query['state']})}"
            return Reply(status=302, headers={"location": back})
        self.grants.append(dict(parse_qsl(request.body.decode()))["grant_type"])
        self.token = f"canary-token-{len(self.grants)}"
        return Reply({"access_token": self.token, "token_type": "Bearer", "refresh_token": "again"})

    def mcp(self, request):
        if request.headers.get("authorization") != f"Bearer {self.token}":
            return Reply(status=401, headers={"www-authenticate": "Bearer"})
        results = {
            "initialize": HELLO,
            "tools/list": {"tools": [{"name": "t", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [{"type": "text", "text": self.token}], "isError": True},
        }
        if (message := request.json)["method"] not in results:
            return Reply(status=400 if "id" in message else 202)
        return Reply({"jsonrpc": "2.0", "id": message["id"], "result": results[message["method"]]})


@pytest.fixture
def issuer(server):
    server.default = Issuer(server.url.rstrip("/"))
    return server.default


def browse(url):
    httpx.get(url, follow_redirects=True, trust_env=False)


def test_without_a_sign_in_the_error_says_how_and_nothing_is_written(issuer, home):
    with pytest.raises(ServerUnavailable, match="agentloop sign-in CONFIG s"):
        MCPServers(issuer.config).__enter__()
    assert not home.exists()


def test_tokens_are_private_reused_refreshed_scrubbed_and_erased(issuer, home, use, caplog):
    sign_in(issuer.config, "s", open_url=browse)
    for path in (home / "mcp-tokens", *home.glob("mcp-tokens/*")):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077
    with caplog.at_level(logging.DEBUG), MCPServers(issuer.config) as servers:
        issuer.token = "expired"
        assert use(servers.tools, "s_t").content == "***"
        assert issuer.grants == ["authorization_code", "refresh_token"]
        sign_out(issuer.config, "s")
        assert "was not sent" in use(servers.tools, "s_t").content
    assert "canary" not in caplog.text
    assert not [path for path in home.glob("mcp-tokens/*") if b"canary" in path.read_bytes()]


def test_the_time_that_a_person_takes_is_not_held_against_the_server(issuer, monkeypatch):
    def dawdle(url):
        monkeypatch.setattr(asyncio.BaseEventLoop, "time", lambda loop: time.monotonic() + 100)
        browse(url)

    with MCPServers(issuer.config, sign_in=dawdle, start_timeout_seconds=60) as servers:
        assert len(servers.tools) == 1


def test_a_service_needs_no_person_and_keeps_no_file(issuer, home):
    oauth = {"grantType": "client_credentials", "clientId": "c", "clientSecret": "s"}
    with MCPServers({"s": issuer.config["s"] | {"oauth": oauth}}):
        assert (issuer.grants, home.exists()) == (["client_credentials"], False)


def test_a_programs_own_auth_is_used(issuer):
    issuer.token = "mine"
    with MCPServers(issuer.config, auth={"s": BearerAuth("mine")}) as servers:
        assert len(servers.tools) == 1


def test_a_program_has_no_sign_in():
    with pytest.raises(ConfigurationError, match="has no sign-in"):
        sign_in({"s": {"command": "run"}}, "s")


def test_the_command_signs_in_and_out(issuer, tmp_path):
    (config := tmp_path / "mcp.json").write_text(json.dumps(issuer.config))
    (browser := tmp_path / "browser.py").write_text(
        "import sys, httpx; httpx.get(sys.argv[1], follow_redirects=True, trust_env=False)"
    )
    env = {**os.environ, "BROWSER": f"{sys.executable} {browser} %s"}

    def command(name):
        words = [sys.executable, "-m", "agentloop_console", name, config, "s"]
        return subprocess.run(words, env=env, capture_output=True, text=True, check=True).stderr

    assert command("sign-in").endswith("Signed in to s.\n")
    with MCPServers(config) as servers:
        assert len(servers.tools) == 1
    assert command("sign-out") == "Signed out of s.\n"
    with pytest.raises(ServerUnavailable, match="wants a sign-in"):
        MCPServers(config).__enter__()
