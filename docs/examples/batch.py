"""Answers each line of a file at half price. Stop it any way you like, and start it again.

    python batch.py prompts.txt > answers.jsonl

The store is the checkpoint: a prompt that is in a batch, or has its answer, is never sent again.
"""

import asyncio
import hashlib
import json
import os
import sys
from pathlib import Path

from agentloop_batch import Batched, BatchStatus
from agentloop_sqlite import SQLiteStore
from tqdm.asyncio import tqdm

from agentloop import Agent, AgentLoopError, Settings, build_client
from agentloop.transcript import Message


async def main(prompts: list[str], checkpoint: Path) -> None:
    bars: dict[str, tqdm] = {}

    def show(batch: BatchStatus) -> None:
        if batch.id not in bars:
            bars[batch.id] = tqdm(desc=batch.id, total=batch.size, leave=False)
        bars[batch.id].update(batch.finished - bars[batch.id].n)
        if batch.ended:
            bars.pop(batch.id).close()

    async def answer(number: int, prompt: str) -> dict[str, str]:
        key = f"{number}-{hashlib.sha256(prompt.encode()).hexdigest()[:16]}"
        # A message whose id is in the conversation already is not added again.
        message = Message.from_prompt(prompt, id="prompt")
        try:
            return {"prompt": prompt, "answer": await agent.arun(message, conversation_id=key)}
        except AgentLoopError as error:
            return {"prompt": prompt, "error": str(error)}

    client = Batched(build_client(Settings.from_env(os.environ)), on_progress=show)
    with client, SQLiteStore(checkpoint) as store:
        agent = Agent(client=client, store=store)
        rows = await tqdm.gather(*(answer(*each) for each in enumerate(prompts)), desc="answers")
    for row in rows:
        print(json.dumps(row))


if __name__ == "__main__":
    file = Path(sys.argv[1])
    lines = file.read_text(encoding="utf-8-sig").split("\n")
    asyncio.run(main([line for line in lines if line.strip()], file.with_suffix(".db")))
