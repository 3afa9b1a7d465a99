"""Runs jobs with one library, in that library's environment. Each order and answer is a line."""

import asyncio
import json
import sys
import time
from importlib import import_module

from jobs import JOBS


async def main(module: str) -> None:
    library = import_module(module)
    tunings = {name: [sorted(each) for each in library.tunings(job)] for name, job in JOBS.items()}
    print(json.dumps({"features": sorted(library.FEATURES), "tunings": tunings}), flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        name, api, url, tuning = json.loads(line)
        began = time.monotonic()
        answers = await library.run(JOBS[name], api, url, set(tuning))
        print(json.dumps({"answers": answers, "seconds": time.monotonic() - began}), flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
