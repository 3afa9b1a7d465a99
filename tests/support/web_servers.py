"""uvicorn on 127.0.0.1, and the Node programs that are its clients, installed on first use."""

import os
import shutil
import socket
import subprocess
import sys
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from programs import CACHE, node_environment

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "docs/examples/chat"
TEST_PACKAGES = ["@ag-ui/client@^1.0.5", "playwright-core@^1.66"]


class Uvicorn:
    """A server that keeps its port when it is started again."""

    def __init__(self, app, listener, arguments, variables):
        self._listener, self._variables = listener, variables
        self._command = [sys.executable, "-m", "uvicorn", "--factory", app, *arguments]
        self._command += ["--fd", str(listener.fileno()), "--log-level", "warning"]
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"

    def start(self):
        environment = {"PYTHONPATH": str(Path(__file__).parent), **self._variables}
        self.process = subprocess.Popen(
            self._command, env=environment, pass_fds=[self._listener.fileno()]
        )

    def wait_until_up(self):
        while self.process.poll() is None:
            with suppress(httpx.TimeoutException):
                return httpx.get(f"{self.url}/is-it-up", timeout=1, trust_env=False)
        raise RuntimeError("The server did not start.")

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def uvicorn(app, *arguments, **variables):
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        # asyncio sets this itself only on a socket that it knows to be TCP.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = Uvicorn(app, listener, arguments, variables)
        server.start()
        try:
            yield server
        finally:
            server.kill()


def shop_server(folder, store=None, *arguments, lease_seconds=3):
    variables = {"SHOP_STORE": store or str(folder / "chats.db"), "SHOP_LEASE": str(lease_seconds)}
    return uvicorn("web_shop:create_app", *arguments, SHOP_FOLDER=str(folder), **variables)


def node_modules():
    """The example's packages, and those that drive the tests."""
    wanted = (EXAMPLE / "package.json").read_bytes()
    folder = CACHE / f"web-{zlib.crc32(wanted + repr(TEST_PACKAGES).encode()):08x}"
    if not (folder / "installed").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "package.json").write_bytes(wanted)
        quietly = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
        install = ["npm", "install", "--no-package-lock", *quietly, *TEST_PACKAGES]
        subprocess.run(install, cwd=folder, env=node_environment(), check=True)
        (folder / "installed").touch()
    return folder / "node_modules"


def chromium():
    """conda-forge has none, so one that is not on the PATH comes from the system's packages."""
    if not shutil.which("chromium"):
        apt = [*([] if os.geteuid() == 0 else ["sudo", "-n"]), "apt-get", "-qq"]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", "-y", "--no-install-recommends", "chromium"], check=True)
    return shutil.which("chromium")
