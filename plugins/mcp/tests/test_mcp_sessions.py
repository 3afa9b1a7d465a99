"""HTTP servers of the older protocol, which keep sessions, and ones that refuse us."""

import logging

import pytest
from agentloop_mcp import MCPServers, ServerUnavailable

from agentloop.testing import Reply

KEY = "canary-7f3a9c1e-in-a-path"
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "old", "version": "1"},
    },
    "tools/list": {"tools": [{"name": "t", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": "Ran"}]},
}


def test_a_session_that_the_server_forgot_is_opened_anew(server, use):
    live = ["first"]

    def answer(request):
        if request.headers.get("mcp-session-id", live[-1]) != live[-1]:
            return Reply(status=404)
        if request.method == "GET":
            return Reply(status=405)
        if (message := request.json)["method"] not in RESULTS:
            return Reply(status=400 if "id" in message else 202)
        body = {"jsonrpc": "2.0", "id": message["id"], "result": RESULTS[message["method"]]}
        return Reply(body, headers={"mcp-session-id": live[-1]})

    server.default = answer
    with MCPServers({"s": {"url": server.url}}) as servers:
        assert use(servers.tools, "s_t").content == "Ran"
        live.append("second")
        assert "not sent" in use(servers.tools, "s_t").content
        assert use(servers.tools, "s_t").content == "Ran"


@pytest.mark.parametrize("kind", ["http", "sse"])
@pytest.mark.parametrize("status", [401, 404])
def test_a_refusal_names_its_status_and_no_key(server, caplog, kind, status):
    server.default = Reply(f"No such key: {KEY}", status)
    url = server.url.replace("//", f"//me:{KEY}1@") + f"/{KEY}2/mcp?key={KEY}3"
    with caplog.at_level(logging.DEBUG), pytest.raises(ServerUnavailable) as caught:
        MCPServers({"s": {"type": kind, "url": url}}).__enter__()
    assert f" {status}" in str(caught.value).replace("'", " ")
    assert KEY not in str(caught.value) + caplog.text


def test_a_url_that_cannot_be_parsed_is_an_error():
    with pytest.raises(ServerUnavailable, match="InvalidURL"):
        MCPServers({"s": {"url": "http://[::1/mcp"}}).__enter__()
