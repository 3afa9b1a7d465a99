"""Researches a question on the web under a dollar limit, on Anthropic or else on OpenAI.

    python research.py "Who makes the most tea?"

It needs both providers' keys.
"""

import os
import sys

from agentloop_tools import citations, web_search
from pydantic import BaseModel

from agentloop import Agent, Fallback, Settings, SpendLimit, build_client


class Finding(BaseModel):
    answer: str
    doubts: list[str]


def main(question: str) -> None:
    env = {"LLM_TIMEOUT_SECONDS": "120", **os.environ}  # leaves time for the second provider
    clients = [build_client(Settings.from_env(env, model=name)) for name in ("anthropic", "openai")]
    with Fallback(*clients) as client:
        agent = Agent(
            [web_search(max_uses=5)],
            client=client,
            system="Search before you answer, and say what you are unsure of.",
            spend_limit=SpendLimit(usd=1.00),
            hooks=["prices"],
        )
        result = agent.run_result(question, output_type=Finding)
    print(result.output.answer)
    for doubt in result.output.doubts:
        print(f"Unsure: {doubt}")
    for citation in citations(result.transcript):
        print(f"Source: {citation.title} <{citation.url}>")
    print(f"Spent about ${result.summary.spent.usd:.4f}.")


if __name__ == "__main__":
    main(sys.argv[1])
