"""PostgreSQL and pgbouncer on 127.0.0.1, each installed on first use.

PostgreSQL comes from conda-forge, unless AGENTLOOP_POSTGRES_BIN names a folder of its programs.
conda-forge has no pgbouncer, so one that is not on the PATH is unpacked from Debian's packages.
"""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg
from programs import CACHE, installed

PASSWORD = "s3cret-of-the-tests"

# Neither program runs as root, and another user may not be able to enter root's cache.
IS_ROOT = os.geteuid() == 0
AS_USER = {"user": "nobody", "group": 65534, "extra_groups": []} if IS_ROOT else {}
PROGRAMS = Path("/var/cache/agentloop-tests") if IS_ROOT else CACHE

PGBOUNCER_SETTINGS = """
[databases]
* = host=127.0.0.1 port={target}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = {folder}/users
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
server_login_retry = 0.2
"""


def _postgres_programs():
    if folder := os.environ.get("AGENTLOOP_POSTGRES_BIN"):
        return Path(folder)
    return installed("postgresql", PROGRAMS)


def _pgbouncer_program():
    """The program, and the environment that it needs."""
    if found := shutil.which("pgbouncer"):
        return found, {}
    if not (program := (prefix := PROGRAMS / "pgbouncer") / "usr/sbin/pgbouncer").exists():
        with TemporaryDirectory() as folder:
            # Package lists of our own, since the machine may have none and we may not be root.
            apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={folder}"]
            apt += ["-o", f"Dir::Cache={folder}"]
            packages = ["libevent-2.1-7", "libc-ares2", "libpq5", "pgbouncer"]
            subprocess.run([*apt, "update"], check=True)
            subprocess.run([*apt, "download", *packages], cwd=folder, check=True)
            prefix.mkdir(parents=True, exist_ok=True)
            for package in sorted(Path(folder).glob("*.deb")):
                subprocess.run(["dpkg", "-x", package, prefix], check=True)
    return program, {"LD_LIBRARY_PATH": os.pathsep.join(map(str, prefix.glob("usr/lib/*-linux-*")))}


class Server:
    """A program that answers PostgreSQL's protocol on a free port."""

    def __init__(self, folder):
        self.folder = folder
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = url_of(self.port)
        self.command, self.environment = [], {}

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, env=self.environment, stderr=log, **AS_USER
            )
        give_up_at = time.monotonic() + 60
        while True:
            try:
                return self.execute("SELECT 1")
            except psycopg.OperationalError:
                if self.process.poll() is not None or time.monotonic() > give_up_at:
                    raise RuntimeError((self.folder / "log").read_text()) from None
                time.sleep(0.05)

    def stop(self):
        """As in a crash: PostgreSQL makes no checkpoint, and must recover from its log."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def execute(self, statement, values=None):
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement, values)
            return cursor.fetchall() if cursor.description else None


def url_of(port, user="postgres", password=PASSWORD):
    return f"postgresql://{user}:{password}@127.0.0.1:{port}/postgres"


@contextmanager
def _new_server():
    with TemporaryDirectory() as folder:
        if IS_ROOT:
            shutil.chown(folder, "nobody")
        server = Server(Path(folder))
        try:
            yield server
        finally:
            if hasattr(server, "process"):
                server.stop()


@contextmanager
def postgres_server():
    """Yield a new, empty `Server`. Its data is in `folder / "data"`."""
    programs = _postgres_programs()
    with _new_server() as server:
        (server.folder / "password").write_text(PASSWORD)
        create = [programs / "initdb", "-D", "data", "-U", "postgres", "--pwfile", "password"]
        create += ["-A", "scram-sha-256", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run(create, cwd=server.folder, stdout=subprocess.DEVNULL, check=True, **AS_USER)
        server.command = [programs / "postgres", "-D", "data", "-p", str(server.port)]
        server.command += ["-h", "127.0.0.1", "-k", ""]
        server.start()
        yield server


@contextmanager
def pgbouncer(postgres):
    """Yield a `Server` that pools transactions on three connections, which it uses in turn."""
    with _new_server() as server:
        (server.folder / "users").write_text(f'"postgres" "{PASSWORD}"\n')
        settings = PGBOUNCER_SETTINGS.format(target=postgres.port, **vars(server))
        (server.folder / "pgbouncer.ini").write_text(settings)
        program, server.environment = _pgbouncer_program()
        server.command = [program, "pgbouncer.ini"]
        server.start()
        yield server
