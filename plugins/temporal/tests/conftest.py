import asyncio
import inspect
import io
import os
import subprocess
import sys
import tarfile
import uuid
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from agentloop_temporal import AgentWorker, Conversations
from temporal_server import temporal_server
from temporalio.client import Client


@pytest.fixture(scope="session")
def address():
    with temporal_server() as running:
        yield running


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The variables under which Python imports the release of version 1, which is read from git."""
    folder, root = tmp_path_factory.mktemp("released"), Path(__file__).parents[3]
    paths = ["agentloop", "plugins/temporal", "tests/support"]
    archive = subprocess.check_output(["git", "archive", "b26a55a", *paths], cwd=root)
    with tarfile.open(fileobj=io.BytesIO(archive)) as source:
        source.extractall(folder, filter="data")
    places = [folder, folder / paths[1], folder / paths[2], folder / "plugins/temporal/tests"]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, places))}


class Fleet:
    """One test's task queue, with workers in this process or in their own."""

    def __init__(self, address, folder):
        self.address, self.folder, self.queue = address, folder, uuid.uuid4().hex
        self.processes = []

    async def connect(self):
        self.client = await Client.connect(self.address, identity="test")
        return Conversations(self.client, task_queue=self.queue)

    @asynccontextmanager
    async def serving(self, *agents, **options):
        conversations = await self.connect()
        async with AgentWorker(self.client, agents, task_queue=self.queue, **options):
            yield conversations

    async def spawn(self, *prompts, env=None):
        """Start shop_worker.py, and wait until it is up and has begun these conversations."""
        script = Path(__file__).with_name("shop_worker.py")
        command = [sys.executable, script, self.address, self.queue, self.folder, *prompts]
        self.processes.append(process := subprocess.Popen(command, env=env))
        await self.until(lambda: process.poll() or process.pid in dict(self.lines("ready")))
        assert process.poll() is None
        return process

    def lines(self, name):
        """What the spawned workers have noted under this name, each with its process id."""
        file = self.folder / name
        rows = file.read_text().splitlines() if file.exists() else []
        return [(int(pid), text) for pid, _, text in (row.partition(" ") for row in rows)]

    async def until(self, condition):
        async with asyncio.timeout(90):
            while not condition():
                await asyncio.sleep(0.02)

    async def histories(self, conversation):
        """The history of each of a conversation's executions, oldest first."""
        found, run_id = [], None
        while run_id != "":
            handle = self.client.get_workflow_handle(conversation.id, run_id=run_id)
            found.insert(0, await handle.fetch_history())
            started = found[0].events[0].workflow_execution_started_event_attributes
            run_id = started.continued_execution_run_id
        return found

    async def stored(self, conversation):
        """Every byte that Temporal keeps of a conversation's histories."""
        histories = await self.histories(conversation)
        return b"".join(event.SerializeToString() for each in histories for event in each.events)


@pytest.fixture
def fleet(address, tmp_path):
    made = Fleet(address, tmp_path)
    yield made
    for process in made.processes:
        process.kill()
        process.wait()


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run async tests. A worker can shut down after this timeout, but not after pytest's."""
    if inspect.iscoroutinefunction(test := pyfuncitem.obj):
        pyfuncitem.obj = lambda **fixtures: asyncio.run(asyncio.wait_for(test(**fixtures), 280))
    return (yield)
