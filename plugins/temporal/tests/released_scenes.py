"""Runs the parity scenarios of version 1 on that release.

Usage: released_scenes.py ADDRESS FOLDER MAX_EVENTS [SCENARIO...]
It prints a line of JSON for each conversation, with its id and what the release made of it.
"""

import asyncio
import importlib.util
import json
import sys
from pathlib import Path

import agentloop_temporal
from agentloop_temporal import workflow

address, folder, max_events = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])


def released_module(name):
    file = Path(agentloop_temporal.__file__).parents[1] / "tests" / f"{name}.py"
    spec = importlib.util.spec_from_file_location(f"released_{name}", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


parity, conftest = released_module("test_temporal_parity"), released_module("conftest")


async def play(name):
    fleet = conftest.Fleet(address, folder)
    (endings, _), conversation = await parity.on_temporal(fleet, name, {})
    _, transcript, summary = endings[-1]
    facts = {"name": name, "id": conversation.id, "queue": fleet.queue, "summary": summary}
    print(json.dumps(facts | {"transcript": transcript.model_dump_json()}))


async def main():
    workflow.MOST_EVENTS = max_events
    for name in sys.argv[4:] or parity.SCENES:
        await play(name)


asyncio.run(main())
