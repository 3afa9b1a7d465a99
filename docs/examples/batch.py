"""Answers each line of a file under a rate limit. Stop it any way you like, and start it again.

    python batch.py prompts.txt > answers.jsonl

The store is the checkpoint: a prompt that has its answer there is never sent again.
"""

import asyncio
import hashlib
import json
import os
import sys
from pathlib import Path

from agentloop_sqlite import SQLiteStore
from tqdm.asyncio import tqdm

from agentloop import Agent, AgentLoopError, Limiter, Settings, Transcript, build_client

REQUESTS_PER_MINUTE = int(os.environ.get("REQUESTS_PER_MINUTE", "500"))
AT_ONCE = 20


async def main(prompts: list[str], checkpoint: Path) -> None:
    limiter = Limiter(requests_per_minute=REQUESTS_PER_MINUTE)
    # A run's deadline starts with the run, so only a few begin at a time.
    places = asyncio.Semaphore(AT_ONCE)

    async def answer(number: int, prompt: str) -> dict[str, str]:
        key = f"{number}-{hashlib.sha256(prompt.encode()).hexdigest()[:16]}"
        async with places:
            try:
                start = Transcript() if key in store else prompt
                result = await agent.arun_result(start, conversation_id=key)
            except AgentLoopError as error:
                return {"prompt": prompt, "error": str(error)}
        return {"prompt": prompt, "answer": result.text}

    client = limiter.wrap(build_client(Settings.from_env(os.environ)))
    with client, SQLiteStore(checkpoint) as store:
        agent = Agent(client=client, store=store)
        rows = await tqdm.gather(*(answer(*each) for each in enumerate(prompts)))
    for row in rows:
        print(json.dumps(row))


if __name__ == "__main__":
    file = Path(sys.argv[1])
    lines = file.read_text(encoding="utf-8-sig").split("\n")
    asyncio.run(main([line for line in lines if line.strip()], file.with_suffix(".db")))
