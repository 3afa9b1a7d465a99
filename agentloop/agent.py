"""The facade: an agent is a client, tools and limits, and each of its methods is one run."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypedDict, Unpack

from agentloop._local.runtime import LocalRuntime, new_id
from agentloop.client import Call, as_client
from agentloop.config import Settings, build_client
from agentloop.decisions import Deny
from agentloop.errors import ApprovalRequired, ConfigurationError, ToolError, check_types
from agentloop.hooks import register
from agentloop.loop import Ledger, Plan, Run, SpendLimit
from agentloop.provider import HostedTool, LLMClient, ModelOptions, ModelRequest
from agentloop.record import well_formed
from agentloop.run_streams import AsyncRunStream, RunStream
from agentloop.scope import enclosing_scope
from agentloop.store import Store
from agentloop.store._journal import Journal
from agentloop.summary import (
    ConversationContext,
    ConversationResult,
    Output,
    SummaryOptions,
)
from agentloop.tools import AnyTool, ToolOptions, by_name, output_spec, tool
from agentloop.transcript import Message, Prompt, Transcript
from agentloop.waiting import AsyncioWaiter, BlockingWaiter, Waiter, drive

Tools = Iterable[Callable[..., Any] | HostedTool]


class RunOptions(TypedDict, total=False):
    """The keywords that every run takes.

    Attributes:
        conversation_id: Random by default. With a store, a known id continues that conversation.
        correlation_id: Yours, to group runs. A sub-agent gets its parent's.
        parent_id: Set for you in a run that a tool starts.
        deps: In place of the agent's.
        hooks: In addition to the agent's.
        decisions: For each waiting call's id: True, False or `Deny(reason)`.
    """

    conversation_id: str | None
    correlation_id: str | None
    parent_id: str | None
    deps: object
    hooks: Iterable[object]
    decisions: Mapping[str, bool | Deny] | None


class Agent:
    """Runs conversations. It holds no run's state, so one agent serves many threads and tasks.

    Args:
        tools: Functions, sync or async, and `HostedTool`s.
        client: Any `LLMClient`. It is used as it is, and `build_client` is what adds retries.
        system: The system prompt.
        name: A label for summaries and traces.
        deps: Passed to each tool that has a parameter named `deps`.
        hooks: Objects with `@hookimpl` methods, or the names of installed hooks.
        max_tokens: The allowance for one reply.
        max_iterations: The most model calls in one run.
        deadline_seconds: The longest that one run may take, or None.
        summary_options: The timeline, stall detection and budget warnings.
        model_options: Temperature, reasoning effort, tool choice and the like.
        spend_limit: The most tokens or dollars for one run.
        store: Where conversations are kept as they happen.
    """

    def __init__(
        self,
        tools: Tools = (),
        *,
        client: LLMClient,
        system: str | None = None,
        name: str | None = None,
        deps: object = None,
        hooks: Iterable[object] = (),
        max_tokens: int = 16_000,
        max_iterations: int = 50,
        deadline_seconds: float | None = 600.0,
        summary_options: SummaryOptions | None = None,
        model_options: ModelOptions | None = None,
        spend_limit: SpendLimit | None = None,
        store: Store | None = None,
    ) -> None:
        _check_positive("max_tokens", max_tokens, int)
        _check_positive("max_iterations", max_iterations, int)
        if deadline_seconds is not None:
            _check_positive("deadline_seconds", deadline_seconds, int | float)
        check_types(
            system=(system, str),
            name=(name, str),
            summary_options=(summary_options, SummaryOptions),
            model_options=(model_options, ModelOptions),
            spend_limit=(spend_limit, SpendLimit),
            store=(store, Store),
        )
        if isinstance(tools, str) or not isinstance(tools, Iterable):
            raise ConfigurationError("tools must be a list of functions.")
        offered = list(tools)
        local = by_name(each for each in offered if not isinstance(each, HostedTool))
        # Here and below, `model_construct` spares a start the building of a validator. Options,
        # if there are any, still get checked and copied.
        template = ModelRequest.model_construct(
            **vars(ModelOptions(**vars(model_options))) if model_options else {},
            messages=(),
            system=system and well_formed(system),
            tools=tuple(each.schema for each in local.values()),
            hosted_tools=tuple(each for each in offered if isinstance(each, HostedTool)),
            max_tokens=max_tokens,
        )
        self.client = as_client(client)
        self.client.check(template)
        self.plan = Plan(local, template, summary_options or SummaryOptions.model_construct())
        self.name, self.deps, self.hooks, self.store = name, deps, register(hooks), store
        self.max_iterations, self.deadline_seconds = max_iterations, deadline_seconds
        self.spend_limit = spend_limit
        self._needing_deps = [each.name for each in local.values() if each.needs_deps]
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
        run = self._begin(prompt, BlockingWaiter(), False, output_type, **options)
        events: RunStream[Output] = RunStream(run)
        return drive(events.finish())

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
        return RunStream(self._begin(prompt, BlockingWaiter(), True, output_type, **options))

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
        run = self._begin(prompt, AsyncioWaiter(), False, output_type, **options)
        events: AsyncRunStream[Output] = AsyncRunStream(run)
        return await events.finish()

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
        return AsyncRunStream(self._begin(prompt, AsyncioWaiter(), True, output_type, **options))

    def as_tool(self, description: str, /, **options: Unpack[ToolOptions]) -> AnyTool:
        """This agent as a tool that takes a task and returns the answer.

        It runs within the calling run's deadline and spend limit. It gets that run's `deps`,
        unless it has its own. The tool's `name` is the agent's, unless given.
        """
        if not (name := options.pop("name", None) or self.name):
            raise ConfigurationError("An agent needs a name to be a tool.")

        async def delegate(task: str, deps: object = None) -> str:
            try:
                result = await self.arun_result(task, deps=deps if self.deps is None else None)
            except ApprovalRequired:
                raise ToolError(f"{name} stopped at a call that needs approval.") from None
            status = result.summary.status
            return result.text if status == "completed" else f"[{status}] {result.text}"

        if any(each.needs_approval for each in self.plan.tools.values()):
            raise ConfigurationError(
                f"{name} has tools that need approval, and a sub-agent cannot pause its parent. "
                "Give those tools to the parent, or approve the whole task with needs_approval."
            )
        return tool(tool(delegate, **options), name=name, description=description)

    def close(self) -> None:
        """Close the client, if `from_env` made it."""
        if self._owns_client:
            self.client.close()

    async def aclose(self) -> None:
        """The same as `close`, in async code."""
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

    def context_for(
        self,
        conversation_id: str | None = None,
        correlation_id: str | None = None,
        parent_id: str | None = None,
        deps: object = None,
    ) -> ConversationContext:
        """For runtimes: describe a run that is about to start here. Raises if it lacks deps."""
        if deps is None and self.deps is None and self._needing_deps:
            raise ConfigurationError(
                f"The tool {self._needing_deps[0]} takes deps: pass deps= to the agent or the run."
            )
        check_types(
            conversation_id=(conversation_id, str),
            correlation_id=(correlation_id, str),
            parent_id=(parent_id, str),
        )
        seconds, parent = self.deadline_seconds or math.inf, enclosing_scope()
        if parent:
            seconds = min(seconds, parent.seconds_left)
            parent_id = parent_id or parent.context.conversation_id
            correlation_id = correlation_id or parent.context.correlation_id
        return ConversationContext(
            conversation_id=conversation_id or new_id(),
            correlation_id=correlation_id,
            parent_id=parent_id,
            agent_name=self.name,
            provider=self.client.name,
            model=self.client.model,
            iteration_limit=self.max_iterations,
            deadline_seconds=None if seconds == math.inf else seconds,
        )

    def _begin(
        self,
        start: Prompt | Transcript,
        waiter: Waiter,
        stream: bool,
        output_type: Any,
        *,
        conversation_id: str | None = None,
        correlation_id: str | None = None,
        parent_id: str | None = None,
        deps: object = None,
        hooks: Iterable[object] = (),
        decisions: Mapping[str, bool | Deny] | None = None,
        **unknown: object,
    ) -> Run:
        if unknown:
            known = ", ".join(["output_type", *RunOptions.__annotations__])
            raise TypeError(f"A run takes {known}, but not {min(unknown)}. Is it the agent's?")
        check_types(decisions=(decisions, Mapping))
        if decisions and self.store is not None and not conversation_id:
            raise ConfigurationError(
                "With a store, decisions need the conversation_id of the run that waits. "
                "Otherwise it would stay waiting, and could be approved again."
            )
        context = self.context_for(conversation_id, correlation_id, parent_id, deps)
        deps, parent = self.deps if deps is None else deps, enclosing_scope()
        call = Call(waiter, stream=stream)
        ledger = Ledger(self.spend_limit, parent.ledger if parent else None)
        journal = None if self.store is None else Journal(self.store, context)
        registry = register(hooks, self.hooks) if hooks else self.hooks
        runtime = LocalRuntime(
            self.client, call, context, registry, ledger, deps=deps, journal=journal, parent=parent
        )
        run = Run(
            self.plan,
            runtime,
            context,
            start
            if isinstance(start, Transcript)
            else Transcript.model_construct(messages=[], started_calls=[]),
            ledger,
            prompt=None if isinstance(start, Transcript) else Message.from_prompt(start),
            output=None if output_type is None else output_spec(output_type),
            decisions=decisions,
        )
        call.deadline = run.deadline
        return run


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
