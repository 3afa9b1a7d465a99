"""Tools, streams, TLS, many runs at once and deadlines, under the library that is named.

The server must echo prompts as `test_concurrency_libraries.py` does.
"""

import sys

LIBRARY = sys.argv[1]
if LIBRARY == "gevent":
    from gevent import monkey

    monkey.patch_all()
    from gevent.pool import Pool
elif LIBRARY == "eventlet":
    import logging

    import eventlet

    # On Python 3.13 it complains of a lock of the standard library's, before we are imported.
    logging.disable()
    eventlet.monkey_patch()
    logging.disable(logging.NOTSET)
    from eventlet import GreenPool as Pool

import asyncio  # noqa: E402
import os  # noqa: E402
import time  # noqa: E402

from agentloop import Agent  # noqa: E402
from agentloop.errors import LoopBudgetExceeded  # noqa: E402
from agentloop.events import TextDelta  # noqa: E402
from agentloop.testing import MODES  # noqa: E402

PROMPTS = [f"together {number}" for number in range(30)]


def shout(text: str) -> str:
    """Say it louder."""
    time.sleep(30 if text == "slow tool" else 0.001)
    return text.upper()


async def gathered(agent):
    return await asyncio.gather(*map(agent.arun, PROMPTS))


if LIBRARY == "uvloop":
    import uvloop

    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
modes = [mode for mode in MODES if mode.is_async == (LIBRARY == "uvloop")]

with Agent.from_env(os.environ, [shout]) as agent:
    for mode in modes:
        events = []
        assert mode.run(agent, "tea", events=events).text == "TEA!"
        deltas = [event.text for event in events if isinstance(event, TextDelta)]
        assert deltas == ["TEA", "!"] * mode.streamed

    if LIBRARY == "uvloop":
        answers = asyncio.run(gathered(agent))
    else:
        answers = list(Pool(len(PROMPTS)).imap(agent.run, PROMPTS))
    assert answers == [f"{prompt.upper()}!" for prompt in PROMPTS]

    if LIBRARY != "uvloop":
        with agent.stream("endless") as stream:
            next(event for event in stream if isinstance(event, TextDelta))

with Agent.from_env(os.environ, [shout], deadline_seconds=0.2) as agent:
    for mode in modes:
        for prompt in ("silence", "slow tool"):
            began = time.monotonic()
            try:
                mode.run(agent, prompt)
            except LoopBudgetExceeded:
                assert time.monotonic() - began < 1.5
            else:
                raise AssertionError(f"{prompt} met no deadline")

print("done", flush=True)
sys.stdin.read()  # the test now looks for connections that were left open
