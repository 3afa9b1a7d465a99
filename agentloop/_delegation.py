"""The tools through which one agent uses another: as a sub-agent, or by handing over to it."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from agentloop._local.setup import Setup
from agentloop.errors import ConfigurationError
from agentloop.summary import ConversationResult
from agentloop.tools import AnyTool, ToolOptions, tool


def sub_agent_tool(
    setup: Setup,
    run: Callable[..., Awaitable[ConversationResult[Any]]],
    description: str,
    output_type: Any,
    options: ToolOptions,
) -> AnyTool:
    """A tool that gives a task to `run`, and returns the answer."""

    async def delegate(task: str, deps: object = None) -> Any:
        result = await run(task, deps=deps if setup.deps is None else None, output_type=output_type)
        if (status := result.summary.status) != "completed":
            return f"[{status}] {result.text}"
        return result.text if output_type is None else result.output

    # From this, `ends_run` knows the value's type again in another process.
    is_type = output_type is not None and not isinstance(output_type, dict)
    delegate.__annotations__["return"] = output_type if is_type else Any if output_type else str
    if not (name := options.get("name") or setup.name):
        raise ConfigurationError("An agent needs a name to be a tool.")
    named: ToolOptions = {**options, "name": name, "description": description}
    return replace(tool(delegate, **named), delegates=True, sub_agent=setup)


def handoff_tool(setup: Setup, description: str, options: ToolOptions) -> AnyTool:
    """A tool that gives the conversation to the agent of `setup`."""

    def hand_off() -> None:
        """The loop does this itself."""

    if not setup.name:
        raise ConfigurationError("An agent needs a name to be handed a conversation.")
    named: ToolOptions = {"name": setup.name, **options, "description": description}
    return replace(tool(hand_off, **named), hands_to=setup)
