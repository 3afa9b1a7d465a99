"""The OpenAI Agents SDK. It reaches Anthropic only through other libraries, and has no batches."""

from typing import Any

import agents
from jobs import KEY, MAX_ROUNDS, MODELS, SYSTEM, Job, prose
from openai import AsyncOpenAI

agents.set_tracing_disabled(True)

FEATURES = {"openai"}


def tunings(job: Job) -> list[set[str]]:
    if job.seconds:
        return []
    searches = [set(), {"defer"}, {"defer", "namespaces"}] if job.tool_count > 10 else [set()]
    return [{cache, *search} for cache in job.cache_tunings() for search in searches]


def make_tools(job: Job, tuning: set[str]) -> list[Any]:
    tools = [agents.function_tool(each, defer_loading="defer" in tuning) for each in job.tools()]
    if "namespaces" in tuning:
        tools = [
            member
            for start in range(0, len(tools), 10)
            for member in agents.tool_namespace(
                name=f"group_{start}", description=prose(45, "it"), tools=tools[start : start + 10]
            )
        ]
    return [*tools, agents.ToolSearchTool()] if "defer" in tuning else tools


def cached_system(text: str) -> list[Any]:
    """The system prompt as a message with a breakpoint, since `instructions` are not cached."""
    marker = {"prompt_cache_breakpoint": {"mode": "explicit"}}
    parts = [{"type": "input_text", "text": SYSTEM, **marker}]
    if ending := text.removeprefix(SYSTEM):
        parts.append({"type": "input_text", "text": ending})
    return [{"role": "developer", "content": parts}]


async def run(job: Job, api: str, url: str, tuning: set[str]) -> list[str]:
    options: Any = {"mode": "explicit"} if "prefix only" in tuning else None
    agent = agents.Agent(
        name="bench",
        instructions=None if tuning else lambda context, _: job.system(context.context),
        model=agents.OpenAIResponsesModel(MODELS[api], AsyncOpenAI(base_url=url, api_key=KEY)),
        model_settings=agents.ModelSettings(prompt_cache_options=options),
        tools=make_tools(job, tuning),
    )
    answers = []
    for number in range(job.conversations):
        history = cached_system(job.system(number)) if tuning else []
        for prompt in job.prompts(number):
            history.append({"role": "user", "content": prompt})
            result = await agents.Runner.run(agent, history, context=number, max_turns=MAX_ROUNDS)
            history = result.to_input_list()
            answers.append(result.final_output)
    return answers
