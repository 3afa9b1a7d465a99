"""agentloop with its default settings."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

import task

from agentloop import Agent
from agentloop.events import TextDelta


def _agent(url: str, api: str, tools: list[Any], http_client: Any = None) -> Any:
    if api == "anthropic":
        model = f"anthropic:{task.ANTHROPIC_MODEL}"
        env = {"ANTHROPIC_API_KEY": task.KEY, "ANTHROPIC_BASE_URL": url}
    else:
        model = f"openai:{task.OPENAI_MODEL}"
        env = {"OPENAI_API_KEY": task.KEY, "OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API": api}
    return Agent.from_env(
        env,
        tools,
        model=model,
        system=task.SYSTEM,
        max_iterations=task.MAX_ROUNDS,
        http_client=http_client,
    )


def _on_aiohttp() -> Any:
    import httpx
    from httpx_aiohttp import HttpxAiohttpClient

    return HttpxAiohttpClient(limits=httpx.Limits(max_connections=1000))


class Sync:
    def __init__(self, url: str, api: str = "completions") -> None:
        self.agent = _agent(url, api, task.TOOLS)

    def run(self, prompt: str) -> str:
        return str(self.agent.run(prompt))

    def stream(self, prompt: str) -> Iterator[str]:
        with self.agent.stream(prompt) as stream:
            for event in stream:
                if isinstance(event, TextDelta):
                    yield event.text


class Async:
    def __init__(self, url: str, api: str = "completions", transport: str = "default") -> None:
        http_client = _on_aiohttp() if transport == "aiohttp" else None
        self.agent = _agent(url, api, task.ASYNC_TOOLS, http_client)

    async def run(self, prompt: str) -> str:
        return str(await self.agent.arun(prompt))

    async def stream(self, prompt: str) -> AsyncIterator[str]:
        async with self.agent.astream(prompt) as stream:
            async for event in stream:
                if isinstance(event, TextDelta):
                    yield event.text
