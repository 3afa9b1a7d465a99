"""Servers built on the official SDK, over each transport."""

import asyncio
import json
import logging
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from agentloop_mcp import MCPServers
from scenes import results

from agentloop import Agent, tool
from agentloop.testing import FakeClient, call

pytestmark = pytest.mark.lengthy

SCRIPT = str(Path(__file__).with_name("shop_server.py"))
KEY = "canary-7f3a9c1e"


@contextmanager
def listening(kind, port=0):
    command = [sys.executable, SCRIPT, kind, str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


@pytest.fixture(scope="module", params=["stdio", "http", "sse"])
def entry(request):
    if (kind := request.param) == "stdio":
        yield {"command": sys.executable, "args": [SCRIPT, "stdio"], "env": {"SHOP_KEY": KEY}}
        return
    with listening(kind) as port:
        url = f"http://127.0.0.1:{port}/{'sse' if kind == 'sse' else 'mcp'}?key={KEY}"
        yield {"type": kind, "url": url, "headers": {"Authorization": f"Bearer {KEY}"}}


@pytest.fixture(scope="module")
def shop(entry):
    with MCPServers({"mcpServers": {"shop": entry}}) as servers:
        yield servers.tools


def test_calls_work_in_every_mode(shop, mode):
    client = FakeClient([call("shop_add", a=2, b=3), call("shop_order", id=7)], "Done")
    total, order = results(mode.run(Agent(shop, client=client)).transcript)
    assert (total.content, json.loads(order.content)) == ("5", {"id": 7, "items": ["tea"]})
    offer = client.requests[0].tools[0]
    assert (offer.description, offer.parameters["required"]) == ("Add two numbers.", ["a", "b"])


def test_a_large_image_arrives_whole(shop, use):
    [image] = use(shop, "shop_photo", size=1_500_000).media
    assert (image.media_type, len(image.data)) == ("image/png", 2_000_000)


def test_the_model_sees_an_error_without_the_key(shop, use):
    result = use(shop, "shop_refuse", reason=f"{KEY} has expired")
    assert result.is_error
    assert result.content.endswith("*** has expired")


def test_the_server_gets_its_key_and_none_of_our_variables(shop, entry, use):
    seen = json.loads(use(shop, "shop_identity").content)
    if "command" in entry:
        assert seen["env"]["SHOP_KEY"] == KEY
        assert not [name for name in seen["env"] if name.startswith("PYTEST")]
    else:
        assert seen["headers"]["authorization"] == f"Bearer {KEY}"


def test_a_key_in_the_url_is_not_logged(shop, use, caplog):
    with caplog.at_level(logging.DEBUG):
        assert use(shop, "shop_add", a=1, b=1).content == "2"
    assert KEY not in caplog.text


def test_a_timeout_cancels_the_call_on_the_server(shop, use):
    hasty = [tool(each, timeout_seconds=1) for each in shop]
    assert "timed out" in use(hasty, "shop_wait").content
    give_up = time.monotonic() + 20
    while json.loads(use(shop, "shop_identity").content)["waits"] != {"begun": 1, "cancelled": 1}:
        assert time.monotonic() < give_up
        time.sleep(0.05)


def test_threads_share_one_connection(shop, use):
    with ThreadPoolExecutor(8) as pool:
        sums = pool.map(lambda n: use(shop, "shop_add", a=n, b=n).content, range(16))
    assert list(sums) == [str(2 * n) for n in range(16)]


def test_an_async_tool_can_block_its_loop_on_a_run_that_calls_a_server(shop, use):
    async def delegate() -> str:
        return use(shop, "shop_add", a=4, b=4).content

    assert use([delegate], "delegate").content == "8"


def test_an_http_server_that_dies_is_used_again_once_it_is_back(use):
    with listening("http") as port, MCPServers({"s": {"url": f"http://127.0.0.1:{port}/mcp"}}) as s:
        assert "outcome of this call is unknown" in use(s.tools, "s_die").content
        assert use(s.tools, "s_add", a=1, b=2).is_error
        with listening("http", port):
            assert use(s.tools, "s_add", a=1, b=2).content == "3"


def test_closing_answers_the_calls_under_way(entry):
    async def main():
        async with MCPServers({"shop": entry}, include=["wait", "identity"]) as servers:
            identity = servers.tools[0]
            before = json.loads(await identity())["waits"]["begun"]
            agent = Agent(servers.tools, client=FakeClient(call("shop_wait"), "Done"))
            run = asyncio.create_task(agent.arun_result("Go"))
            while json.loads(await identity())["waits"]["begun"] == before:
                await asyncio.sleep(0.01)
        return await run

    assert "unknown" in results(asyncio.run(main()).transcript)[0].content


def test_a_url_with_no_type_may_have_only_the_older_transport(use):
    with listening("sse") as port, MCPServers({"s": {"url": f"http://127.0.0.1:{port}/sse"}}) as s:
        assert use(s.tools, "s_add", a=1, b=2).content == "3"
