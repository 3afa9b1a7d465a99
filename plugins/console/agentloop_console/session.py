"""One conversation in this process: its turns, the approvals within them, and how each ended."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from math import inf
from typing import Any

from agentloop import Agent, Allow, Result, Transcript
from agentloop.errors import ApprovalRequired, ConfigurationError, RunCancelled
from agentloop.run_streams import RunStream
from agentloop.summary import ConversationResult, ConversationSummary
from agentloop.summary import ConversationStatus as Status
from agentloop_console import mcp
from agentloop_console.approvals import Approvals
from agentloop_console.archive import Archive
from agentloop_console.display import Display, waiting_text
from agentloop_console.failures import error_message
from agentloop_console.figures import model_of, summary_line
from agentloop_console.inputs import PromptPart, read_schema, read_transcript
from agentloop_console.options import AgentOptions, open_client
from agentloop_console.screen import Screen
from agentloop_console.terminal import is_interactive, note, one_line
from agentloop_console.waiting import Decisions, WaitingCall, waiting_calls

_NOT_FAILURES = (ApprovalRequired, RunCancelled)
_ADVICE = {
    Status.TRUNCATED: "The answer was cut off. Raise --max-tokens for a longer one.",
    Status.TOKEN_LIMIT: "Ask for less at a time, or raise --max-tokens.",
    Status.ITERATION_LIMIT: "Raise --max-iterations to allow more.",
    Status.DEADLINE_EXCEEDED: "Raise --deadline to allow more time.",
    Status.SPEND_LIMIT: "Raise --spend-tokens or --spend-usd to allow more.",
}


@dataclass
class TurnResult:
    """A turn: one run, and one more after each round of approvals.

    Attributes:
        waiting: The calls that the turn is paused for.
        model: The one that answered last, if the conversation has been handed to another agent.
        attended_runs: How many of the runs had ended when the user last answered a question.
    """

    summaries: list[ConversationSummary] = field(default_factory=list)
    result: ConversationResult[Any] | None = None
    error: BaseException | None = None
    waiting: list[WaitingCall] = field(default_factory=list)
    model: str | None = None
    attended_runs: int = 0

    def print_status(self) -> None:
        """Say on stderr what went wrong, if anything did, and what the turn took."""
        if isinstance(self.error, Exception) and not isinstance(self.error, _NOT_FAILURES):
            note(f"Error: {error_message(self.error)}", fg="red")
        elif isinstance(self.error, SystemExit):
            note("Error: A hook called sys.exit. Make it raise an exception.", fg="red")
        for each in self.waiting:
            wanted = "approval" if each.waits_for == "approval" else "a result"
            line = f"Waiting for {wanted} ({one_line(each.call.id)}): {waiting_text(each)}"
            note(line, fg="yellow")
        if advice := _ADVICE.get(self.summaries[-1].status):
            note(advice, fg="yellow")
        note(one_line(summary_line(self.summaries, self.model)))


@dataclass
class Session:
    """A conversation and its agent.

    Attributes:
        stack: Closes what the session opens.
        saved: Whether the store has the conversation.
        completed: Whether its last run did. A tool that ends a run leaves no answer to tell by.
        servers: The `MCPServers` among the agent's tools.
    """

    agent: Agent
    options: AgentOptions
    archive: Archive | None
    stack: ExitStack
    id: str
    transcript: Transcript
    saved: bool = False
    completed: bool = False
    approvals: Approvals = field(default_factory=Approvals)
    servers: Sequence[Any] = ()

    def turn(
        self, prompt: Sequence[PromptPart], screen: Screen, decisions: Decisions
    ) -> TurnResult:
        """Answer `prompt`, or with none go on. A person who is present decides on waiting calls."""
        if not prompt:
            self._check_pending(decisions)
        turn = TurnResult()
        self._run(prompt, screen, decisions, turn)
        while turn.waiting and is_interactive() and (decisions := self._decide(turn)):
            paused = turn.error
            self._run((), screen, decisions, turn)
            if isinstance(turn.error, ConfigurationError) and self._has_refused_edit(decisions):
                note(f"Error: {error_message(turn.error)}", fg="red")
                turn.summaries.pop()
                turn.error, turn.waiting = paused, list(waiting_calls(self.transcript))
        return turn

    def switch_model(self, model: str) -> None:
        """Go on with another client."""
        agent = self.agent.replace(client=open_client(self.stack, model))
        self.agent = self.stack.enter_context(agent)
        self.options = self.options.model_copy(update={"model": model})
        if self.saved:
            self._save_options()

    def start_over(self, transcript: Transcript) -> None:
        """Begin another conversation with the same agent. It is saved with its first run."""
        self.id, self.transcript = _new_id(), transcript
        self.saved = self.completed = False

    def command(self, name: str, *arguments: str) -> str:
        """The command line that does `name` to this conversation."""
        store = ["--store", self.archive.option] if self.archive and self.archive.option else []
        return one_line(shlex.join(["agentloop", name, self.id, *store, *arguments]))

    def has_work(self) -> bool:
        """Whether the conversation can go on without a new message."""
        if self.completed or not self.transcript.messages:
            return bool(self.transcript.inbox)
        last = self.transcript.messages[-1]
        is_cut_short = last.interrupted or last.stop_reason in ("paused", "max_tokens")
        return bool(last.role == "user" or last.tool_calls or is_cut_short or self.transcript.inbox)

    def _decide(self, turn: TurnResult) -> Decisions:
        """Each approval starts a run with new limits. Runs that nobody attends share one set."""
        if self.approvals.allows_all(turn.waiting):
            unattended = turn.summaries[turn.attended_runs :]
            calls = sum(each.iterations for each in unattended)
            seconds = sum(each.elapsed_seconds for each in unattended)
            if calls < self.agent.max_iterations and seconds < (self.agent.deadline_seconds or inf):
                return self.approvals.decide(turn.waiting)
            if not self.approvals.confirm_going_on(calls, seconds):
                return {}
        turn.attended_runs = len(turn.summaries)
        return self.approvals.decide(turn.waiting)

    def _has_refused_edit(self, decisions: Decisions) -> bool:
        waiting = waiting_calls(self.transcript)
        return any(isinstance(decisions.get(each.call.id), Allow) for each in waiting)

    def _check_pending(self, decisions: Decisions) -> None:
        """A call must not be lost to "unknown tool" only because its tools were not given."""
        began_by = self.transcript.identity and self.transcript.identity.agent_name
        if self.options.agent and began_by == self.agent.name:
            return  # its own agent, whose handoffs and tool sources have more tools than `plan`
        tools = {*self.agent.plan.tools, *mcp.tool_names(self.servers)}
        for call in self.transcript.pending_tool_calls():
            decision = decisions.get(call.id)
            needs_tool = decision is not False and not isinstance(decision, Result)
            if needs_tool and call.tool_name not in tools:
                raise ConfigurationError(
                    f"A call of {call.tool_name!r} is waiting, and there is no such tool here. "
                    f"Give it with --tools, --mcp or --agent, "
                    f"or give --deny {shlex.quote(call.id)}.{mcp.unavailable_text(self.servers)}"
                )

    def _run(
        self, prompt: Sequence[PromptPart], screen: Screen, decisions: Decisions, turn: TurnResult
    ) -> None:
        # The store has a saved conversation's history, so only what is new is passed.
        start = (prompt or Transcript()) if self.saved else self.transcript
        if prompt and not self.saved:
            self.transcript.add_user_message(prompt)
        stream = self.agent.stream(
            start,
            conversation_id=self.id,
            decisions=decisions,
            output_type=self.options.output_schema,  # type: ignore[arg-type]
        )
        display = Display(screen)
        try:
            self._follow(stream, screen, display)
            turn.result, turn.error = stream.result, None
            display.finish(stream.result)
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            if stream.summary is None or isinstance(error, BrokenPipeError):
                raise
            turn.error = error
            display.stop(error)
        if stream.transcript.messages:
            self.transcript = stream.transcript
        self.completed = turn.error is None and stream.result.summary.status == "completed"
        is_paused = isinstance(turn.error, ApprovalRequired)
        turn.waiting = list(waiting_calls(self.transcript)) if is_paused else []
        if stream.summary:
            turn.summaries.append(stream.summary)
        own = [charge for charge in self.transcript.charges if not charge.sub_agent]
        turn.model = model_of(own[-1]) if own and self.transcript.agent else None

    def _follow(self, stream: RunStream[Any], screen: Screen, display: Display) -> None:
        with stream:
            # A run that fails before it holds the conversation has no events, and only raises.
            display.show(next(stream))
            self._save_options()
            with screen.during(stream):
                for event in stream:
                    display.show(event)

    def _save_options(self) -> None:
        if self.archive:
            self.saved = True
            self.archive.save_options(self.id, self.options)


@contextmanager
def open_session(
    name: str | None,
    *,
    keep_schema: bool = False,
    store: str | None,
    no_save: bool,
    fresh: bool = False,
    schema: str | None = None,
    **given: Any,
) -> Iterator[Session]:
    """Start a conversation, or take up the saved one or transcript file that `name` stands for."""
    with ExitStack() as stack:
        transcript = Transcript() if name is None else read_transcript(name)
        if transcript:  # a file starts a new conversation, which has spent nothing
            transcript.charges, transcript.budget_start = [], 0
        info, earlier = None, AgentOptions()
        archive = None if no_save else stack.enter_context(Archive(store))
        if transcript is None:
            if archive is None:
                raise ConfigurationError(
                    "A saved conversation must record what runs in it: leave out --no-save."
                )
            info = archive.find(name or "")
            transcript = archive.store.load(info.id)
            earlier = earlier if fresh else _saved_options(archive, info.id)
        if not keep_schema:
            earlier = earlier.model_copy(update={"output_schema": None})
        options = earlier.updated({**given, "output_schema": schema and read_schema(schema)})
        agent, servers = options.open_agent(stack, archive.store if archive else None)
        session = Session(agent, options, archive, stack, _new_id(), transcript, servers=servers)
        if info:
            session.id, session.saved, session.completed = info.id, True, info.status == "completed"
        yield session


def _new_id() -> str:
    return os.urandom(12).hex()


def _saved_options(archive: Archive, conversation_id: str) -> AgentOptions:
    if (options := archive.load_options(conversation_id)) is None:
        note("This conversation has no saved options: it gets only those given now.", fg="yellow")
    return options or AgentOptions()
