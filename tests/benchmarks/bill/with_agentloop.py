"""agentloop. Like each library's file, it has `FEATURES`, `tunings` and `run`."""

import asyncio

from agentloop_batch import Batched
from jobs import KEY, MAX_ROUNDS, MODELS, Job

from agentloop import Agent, Compaction, ModelOptions, Settings, Transcript, build_client, tool

FEATURES = {"anthropic", "openai", "batch", "compaction", "new servers"}
PREFIX_ONLY = {
    "anthropic": {"cache_control": None},
    "openai": {"prompt_cache_options": {"mode": "explicit"}},
}


def tunings(job: Job) -> list[set[str]]:
    if job.seconds:
        return [{"read_only"}]
    searches = [set(), {"defer"}] if job.tool_count > 10 else [set()]
    every = [{cache, *search} - {"cache"} for cache in job.cache_tunings() for search in searches]
    return [tuning for tuning in every if tuning]


def make_agent(job: Job, api: str, url: str, tuning: set[str]) -> Agent:
    prefix = api.upper()
    env = {f"{prefix}_API_KEY": KEY, f"{prefix}_BASE_URL": url, f"{prefix}_MODEL": MODELS[api]}
    client = build_client(Settings.from_env(env | {"OPENAI_API": "responses"}))
    options = {"defer": "defer" in tuning, "read_only": "read_only" in tuning}
    return Agent(
        [tool(each, **options) for each in job.tools()],
        client=Batched(client, gather_seconds=1, poll_seconds=0.1)
        if "batch" in job.needs
        else client,
        system=job.system,
        hooks=[Compaction(40_000)] if "compaction" in job.needs else [],
        model_options=ModelOptions(extra_body=PREFIX_ONLY[api] if "prefix only" in tuning else {}),
        max_iterations=MAX_ROUNDS,
    )


async def run(job: Job, api: str, url: str, tuning: set[str]) -> list[str]:
    """Every turn's answer."""
    shared, answers = make_agent(job, api, url, tuning), []

    async def converse(number: int) -> None:
        agent, transcript = shared, Transcript()
        for prompt in job.prompts(number):
            if "new servers" in job.needs:
                await agent.client.aclose()
                agent = make_agent(job, api, url, tuning)
                transcript = Transcript.model_validate_json(transcript.model_dump_json())
            transcript.add_user_message(prompt)
            answers.append((await agent.aconverse_result(transcript, deps=number)).text)

    if "batch" in job.needs:
        await asyncio.gather(*map(converse, range(job.conversations)))
    else:
        for number in range(job.conversations):
            await converse(number)
    await shared.client.aclose()
    return answers
