"""A Temporal dev server on 127.0.0.1, installed from conda-forge on first use."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager

from programs import installed

SETTINGS = (
    "frontend.enableServerVersionCheck=false",
    # The default of 20 makes each step wait about 80 ms for its turn.
    "history.transferProcessorMaxPollRPS=1000",
)


@contextmanager
def temporal_server():
    """Yield the address of a new server, which keeps its data in memory."""
    # The server exits if another process takes one of its ports between the probe and its start.
    for _ in range(3):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        start = [
            installed("temporalio-cli") / "temporal",
            "server",
            "start-dev",
            "--ip",
            "127.0.0.1",
            "--port",
            str(port),
        ]
        start += ["--headless", "--disable-config-file", "--log-level", "never"]
        start += [word for setting in SETTINGS for word in ("--dynamic-config-value", setting)]
        with subprocess.Popen(start, env=_environment(), stdout=subprocess.DEVNULL) as server:
            try:
                if _comes_up(server, address := f"127.0.0.1:{port}"):
                    yield address
                    return
            finally:
                server.kill()
    raise RuntimeError("The Temporal dev server did not start.")


def _environment():
    return {**os.environ, "TEMPORAL_VERSION_CHECK_DISABLED": "1"}


def _comes_up(server, address):
    ready = [
        installed("temporalio-cli") / "temporal",
        "workflow",
        "count",
        "--address",
        address,
        "--disable-config-file",
    ]
    deadline = time.monotonic() + 60
    while server.poll() is None and time.monotonic() < deadline:
        if not subprocess.run(ready, env=_environment(), capture_output=True).returncode:
            return True
        time.sleep(0.2)
    return False
