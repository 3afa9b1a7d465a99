"""The real `ai` and `@ag-ui/client` packages, against two uvicorn servers on one SQLite file."""

import shutil
import subprocess
from pathlib import Path

import pytest
from programs import node_environment
from web_servers import node_modules, shop_server

pytestmark = [pytest.mark.web, pytest.mark.timeout(600)]

CLIENTS = Path(__file__).with_name("clients")


@pytest.mark.parametrize("protocol", ["ai-sdk", "ag-ui"])
def test_a_real_client_goes_through_every_feature(protocol, tmp_path):
    work = shutil.copytree(CLIENTS, tmp_path / "clients")
    (work / "node_modules").symlink_to(node_modules())
    with shop_server(tmp_path) as here, shop_server(tmp_path) as there:
        here.wait_until_up()
        there.wait_until_up()
        variables = {"HERE": here.url, "THERE": there.url, "FOLDER": str(tmp_path)}
        command = ["node", "--test", "--test-timeout=60000", "--test-force-exit"]
        done = subprocess.run(
            [*command, "--test-reporter=spec", f"{protocol}.test.mjs"],
            cwd=work,
            env=node_environment() | variables,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert " skipped 0" in done.stdout
    assert "[ag-ui]" not in done.stdout, "the client warned of a breach of its protocol"
