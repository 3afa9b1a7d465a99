"""The facade: an agent is a client, tools and limits, and each of its methods is one run."""

import sys
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from typing import Any, Literal, Self, Unpack

from agentloop._delegation import handoff_tool, sub_agent_tool
from agentloop._local.begin import RunOptions, RunSettings, begin
from agentloop._local.runtime import LocalRuntime
from agentloop._local.setup import Setup, System, ToolSource
from agentloop._local.watchers import finish_endings
from agentloop._recovery import OptionsFor, Recovered, Recovery, Unfinished
from agentloop.client import as_client
from agentloop.config import Settings, build_client
from agentloop.errors import ConfigurationError, check_types
from agentloop.hooks import register
from agentloop.loop import DrivenRuntime, LoopOptions, Run, SpendLimit, converse
from agentloop.provider import HostedTool, LLMClient, ModelOptions, ModelRequest
from agentloop.run_streams import AsyncRunStream, RunStream
from agentloop.store import Store
from agentloop.summary import ConversationResult, Output, SummaryOptions
from agentloop.tools import AnyTool, ToolOptions
from agentloop.transcript import Prompt, Transcript
from agentloop.waiting import AsyncioWaiter, BlockingWaiter, Waiter, drive

__all__ = ["Agent", "RunOptions", "ToolSource", "run_conversation_result"]

RECOVERED_AT_ONCE = 16

Tools = Iterable[Callable[..., Any] | HostedTool | ToolSource]


class Agent:
    """Runs conversations. It holds no run's state, so one agent serves many threads and tasks.

    Args:
        tools: Functions, sync or async, and `HostedTool`s.
        client: Any `LLMClient`. It is used as it is, and `build_client` is what adds retries.
        system: The system prompt, or a function of `deps`, sync or async, that gives it for a run.
        name: A label for summaries and traces.
        deps: Passed to each tool and hook that has a parameter named `deps`.
        hooks: Objects with `@hookimpl` methods, or the names of installed hooks.
        max_tokens: The allowance for one reply.
        max_iterations: The most model calls in one run.
        deadline_seconds: The longest that one run may take, or None. "auto" is the client's
            choice: 600, or None if it sends batches.
        summary_options: The timeline, stall detection and budget warnings.
        model_options: Temperature, reasoning effort, tool choice and the like.
        loop_options: Corrections of typed output, calls at once, and the longest result.
        spend_limit: The most tokens or dollars for one run, or for one conversation.
        store: Where conversations are kept as they happen.
    """

    def __init__(
        self,
        tools: Tools = (),
        *,
        client: LLMClient,
        system: System | None = None,
        name: str | None = None,
        deps: object = None,
        hooks: Iterable[object] = (),
        max_tokens: int = 16_000,
        max_iterations: int = 50,
        deadline_seconds: float | Literal["auto"] | None = "auto",
        summary_options: SummaryOptions | None = None,
        model_options: ModelOptions | None = None,
        loop_options: LoopOptions | None = None,
        spend_limit: SpendLimit | None = None,
        store: Store | None = None,
    ) -> None:
        _check_positive("max_tokens", max_tokens, int)
        _check_positive("max_iterations", max_iterations, int)
        if deadline_seconds not in (None, "auto"):
            _check_positive("deadline_seconds", deadline_seconds, int | float)
        check_types(
            system=(None if callable(system) else system, str),
            name=(name, str),
            summary_options=(summary_options, SummaryOptions),
            model_options=(model_options, ModelOptions),
            loop_options=(loop_options, LoopOptions),
            spend_limit=(spend_limit, SpendLimit),
            store=(store, Store),
        )
        if isinstance(tools, str) or not isinstance(tools, Iterable):
            raise ConfigurationError("tools must be a list of functions.")
        # Here and below, `model_construct` spares a start the building of a validator. Options,
        # if there are any, still get checked and copied.
        template = ModelRequest.model_construct(
            **vars(ModelOptions(**vars(model_options))) if model_options else {},
            messages=(),
            max_tokens=max_tokens,
        )
        self.client, self.name, self.deps, self.store = as_client(client), name, deps, store
        self.max_iterations, self._has_own_deadline = max_iterations, deadline_seconds != "auto"
        self.deadline_seconds = (
            self.client.default_deadline_seconds if deadline_seconds == "auto" else deadline_seconds
        )
        self.spend_limit, self.hooks = spend_limit, register(hooks)
        self.summary_options = summary_options or SummaryOptions.model_construct()
        self._setup = Setup(
            name=name,
            client=self.client,
            tools=[tools] if hasattr(tools, "current_tools") else list(tools),
            template=template,
            system=system,
            deps=deps,
            hooks=self.hooks,
            options=loop_options or LoopOptions.model_construct(),
        )
        self.plan, self._model_options = self._setup.plan, model_options
        self._owns_client = False

    @classmethod
    def from_env(
        cls,
        env: Mapping[str, str],
        tools: Tools = (),
        *,
        model: str | None = None,
        http_client: object = None,
        **agent_arguments: Any,
    ) -> Self:
        """Make an agent and its client from variables, such as `os.environ`. Use it in `with`.

        Args:
            env: The variables to read.
            tools: As for `Agent`.
            model: "provider" or "provider:model". By default, `LLM_PROVIDER`.
            http_client: An httpx client or a vendor SDK's client to send through.
            **agent_arguments: As for `Agent`.
        """
        env = Settings(env).env  # so that no traceback shows the keys among our locals
        client = build_client(Settings.from_env(env, model=model, http_client=http_client))
        try:
            agent = cls(tools, client=client, **agent_arguments)
        except BaseException:
            client.close()
            raise
        agent._owns_client = True
        return agent

    def replace(self, **arguments: Any) -> Self:
        """A copy with other arguments. It shares this agent's client, and never closes it."""
        setup, template = self._setup, self.plan.template
        kept = {
            "tools": [*setup.own_tools.values(), *setup.sources, *template.hosted_tools],
            "system": setup.system,
            "max_tokens": template.max_tokens,
            "model_options": self._model_options,
            "loop_options": setup.options,
            **{name: getattr(self, name) for name in ("client", "name", "deps", "hooks")},
            **{name: getattr(self, name) for name in RunSettings._fields},
            "deadline_seconds": self.deadline_seconds if self._has_own_deadline else "auto",
        }
        return type(self)(**kept | arguments)

    def run(self, prompt: Prompt, *, output_type: Any = None, **options: Unpack[RunOptions]) -> str:
        """Answer a prompt, and return the text."""
        return self.run_result(prompt, output_type=output_type, **options).text

    def run_result(
        self,
        prompt: Prompt | Transcript,
        *,
        output_type: type[Output] | None = None,
        **options: Unpack[RunOptions],
    ) -> ConversationResult[Output]:
        """Answer a prompt, and return the text, typed output, transcript and summary."""
        return drive(self._run(prompt, BlockingWaiter(), output_type, options))

    def converse(
        self, transcript: Transcript, *, output_type: Any = None, **options: Unpack[RunOptions]
    ) -> Transcript:
        """Go on from a transcript, which is extended in place and returned."""
        return self.converse_result(transcript, output_type=output_type, **options).transcript

    def converse_result(
        self,
        transcript: Transcript,
        *,
        output_type: type[Output] | None = None,
        **options: Unpack[RunOptions],
    ) -> ConversationResult[Output]:
        """Go on from a transcript, and return the whole result."""
        check_types(transcript=(transcript, Transcript))
        return self.run_result(transcript, output_type=output_type, **options)

    def stream(
        self,
        prompt: Prompt | Transcript,
        *,
        output_type: type[Output] | None = None,
        **options: Unpack[RunOptions],
    ) -> RunStream[Output]:
        """Iterate over a run's events, inside `with`. Afterwards it has the `result`."""
        return RunStream(*self._begin(prompt, BlockingWaiter(), output_type, options))

    async def arun(
        self, prompt: Prompt, *, output_type: Any = None, **options: Unpack[RunOptions]
    ) -> str:
        """The same as `run`, in async code."""
        return (await self.arun_result(prompt, output_type=output_type, **options)).text

    async def arun_result(
        self,
        prompt: Prompt | Transcript,
        *,
        output_type: type[Output] | None = None,
        **options: Unpack[RunOptions],
    ) -> ConversationResult[Output]:
        """The same as `run_result`, in async code."""
        return await self._run(prompt, AsyncioWaiter(), output_type, options)

    async def aconverse(
        self, transcript: Transcript, *, output_type: Any = None, **options: Unpack[RunOptions]
    ) -> Transcript:
        """The same as `converse`, in async code."""
        result = await self.aconverse_result(transcript, output_type=output_type, **options)
        return result.transcript

    async def aconverse_result(
        self,
        transcript: Transcript,
        *,
        output_type: type[Output] | None = None,
        **options: Unpack[RunOptions],
    ) -> ConversationResult[Output]:
        """The same as `converse_result`, in async code."""
        check_types(transcript=(transcript, Transcript))
        return await self.arun_result(transcript, output_type=output_type, **options)

    def astream(
        self,
        prompt: Prompt | Transcript,
        *,
        output_type: type[Output] | None = None,
        **options: Unpack[RunOptions],
    ) -> AsyncRunStream[Output]:
        """The same as `stream`, inside `async with`."""
        return AsyncRunStream(*self._begin(prompt, AsyncioWaiter(), output_type, options))

    def recover(
        self, options: OptionsFor | None = None, *, at_once: int | None = None
    ) -> Recovered:
        """Go on with each stored conversation of this agent that a crash or shutdown cut short.

        Args:
            options: Gives the keywords for one conversation's run, such as its `deps`. It may be
                async.
            at_once: The most conversations that run side by side. By default 16, or all of them if
                the client sends batches.

        Returns:
            By conversation id, the result of its run, or the error that the run ended in.
        """
        return drive(self._recover(BlockingWaiter, options, at_once))

    async def arecover(
        self, options: OptionsFor | None = None, *, at_once: int | None = None
    ) -> Recovered:
        """The same as `recover`, in async code."""
        return await self._recover(AsyncioWaiter, options, at_once)

    def as_tool(
        self, description: str, /, *, output_type: Any = None, **options: Unpack[ToolOptions]
    ) -> AnyTool:
        """This agent as a tool that takes a task and returns the answer.

        It runs within the calling run's deadline, spend limit and guards. It gets that run's
        `deps`, unless it has its own. The tool's `name` is the agent's, unless given.
        """
        return sub_agent_tool(self._setup, self.arun_result, description, output_type, options)

    def as_handoff(self, description: str, /, **options: Unpack[ToolOptions]) -> AnyTool:
        """A tool that gives this agent the conversation, for that run and later ones.

        The tool's `name` is the agent's, unless given.
        """
        return handoff_tool(self._setup, description, options)

    def begin_run(
        self, transcript: Transcript, *, output_type: Any = None, **options: Unpack[RunOptions]
    ) -> tuple[Run, DrivenRuntime]:
        """For authors of runtimes: an async run that has taken no step, and what takes them.

        The caller does the loop's part, from the runtime's `hold` and `open` to its `close`.
        """
        return self._begin(transcript, AsyncioWaiter(), output_type, options)

    def close(self) -> None:
        """Wait for any async `on_conversation_end`, and close the client if `from_env` made it."""
        drive(finish_endings(BlockingWaiter(), self.client))
        if self._owns_client:
            self.client.close()

    async def aclose(self) -> None:
        """The same as `close`, in async code."""
        await finish_endings(AsyncioWaiter(), self.client)
        if self._owns_client:
            await self.client.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _begin(
        self, start: Prompt | Transcript, waiter: Waiter, output_type: Any, options: RunOptions
    ) -> tuple[Run, LocalRuntime]:
        settings = RunSettings(*(getattr(self, name) for name in RunSettings._fields))
        options = options if options.get("deps") is not None else {**options, "deps": self.deps}
        return begin(self._setup, settings, start, waiter, output_type, options)

    async def _run(
        self, start: Prompt | Transcript, waiter: Waiter, output_type: Any, options: RunOptions
    ) -> ConversationResult[Any]:
        return await converse(self._begin(start, waiter, output_type, options)[0])

    async def _recover(
        self, new_waiter: Callable[[], Waiter], options: OptionsFor | None, at_once: int | None
    ) -> Recovered:
        if at_once is None:
            sends_batches = self.client.default_deadline_seconds is None
            at_once = sys.maxsize if sends_batches else RECOVERED_AT_ONCE
        _check_positive("at_once", at_once, int)
        agent = copy(self)
        agent.store = unfinished = await new_waiter().run(lambda: Unfinished(self.store, self.name))
        return await Recovery(agent._begin, new_waiter).resume_all(
            unfinished.found, options, at_once
        )


def _check_positive(name: str, value: Any, kind: Any) -> None:
    if not (isinstance(value, kind) and value > 0):
        number = "whole number" if kind is int else "number"
        raise ConfigurationError(f"{name} must be a {number} above 0, not {value!r}.")


def run_conversation_result(
    transcript: Transcript, client: LLMClient, tools: Tools = (), **arguments: Any
) -> ConversationResult[Any]:
    """Go on from a transcript without keeping an agent. It takes the keywords of both."""
    per_run = {"conversation_id", "correlation_id", "parent_id", "output_type", "decisions"}
    options = {name: arguments.pop(name) for name in per_run & arguments.keys()}
    return Agent(tools, client=client, **arguments).converse_result(transcript, **options)
