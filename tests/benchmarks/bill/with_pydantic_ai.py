"""pydantic-ai. Its compaction asks a model or the provider, which the meter does not simulate."""

import asyncio
from datetime import timedelta
from typing import Any

from jobs import KEY, MAX_ROUNDS, MODELS, SYSTEM, Job
from pydantic_ai import Agent, RunContext, Tool, UsageLimits
from pydantic_ai.capabilities import BatchModelRequests, Caching, ToolSearch
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

FEATURES = {"anthropic", "openai", "batch"}


def tunings(job: Job) -> list[set[str]]:
    if job.seconds:
        return []
    searches = [set(), {"defer"}, {"defer", "own search"}] if job.tool_count > 10 else [set()]
    return [{cache, *search} for cache in job.cache_tunings() for search in searches]


def make_agent(job: Job, api: str, url: str, tuning: set[str]) -> Agent[int]:
    if api == "anthropic":
        model: Any = AnthropicModel(
            MODELS[api], provider=AnthropicProvider(base_url=url, api_key=KEY)
        )
    else:
        model = OpenAIResponsesModel(
            MODELS[api], provider=OpenAIProvider(base_url=url, api_key=KEY)
        )
    capabilities: list[Any] = [Caching(messages="cache" in tuning)] if tuning else []
    if "own search" in tuning:
        capabilities.append(ToolSearch(strategy="keywords", max_results=5))
    if "batch" in job.needs:
        poll = timedelta(seconds=1)
        capabilities.append(BatchModelRequests(max_requests=job.conversations, poll_interval=poll))

    def ending(context: RunContext[int]) -> str:
        return job.system(context.deps).removeprefix(SYSTEM).strip()

    return Agent(
        model,
        deps_type=int,
        instructions=[SYSTEM, ending] if job.per_user else SYSTEM,
        tools=[Tool(each, defer_loading="defer" in tuning) for each in job.tools()],
        capabilities=capabilities,
    )


async def run(job: Job, api: str, url: str, tuning: set[str]) -> list[str]:
    agent, answers = make_agent(job, api, url, tuning), []
    limits = UsageLimits(request_limit=MAX_ROUNDS)

    async def converse(number: int) -> None:
        history = None
        for prompt in job.prompts(number):
            result = await agent.run(
                prompt, message_history=history, deps=number, usage_limits=limits
            )
            history = result.all_messages()
            answers.append(result.output)

    if "batch" in job.needs:
        await asyncio.gather(*map(converse, range(job.conversations)))
    else:
        for number in range(job.conversations):
            await converse(number)
    return answers
