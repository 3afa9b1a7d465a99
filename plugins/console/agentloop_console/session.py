"""One conversation in this process: its turns, the approvals within them, and how each ended."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TextIO

import click

from agentloop import Agent, Deny, Result, Transcript, events
from agentloop.decisions import Decision
from agentloop.errors import ApprovalRequired, ConfigurationError
from agentloop.summary import ConversationResult, ConversationSummary
from agentloop.summary import ConversationStatus as Status
from agentloop_console.archive import Archive
from agentloop_console.display import Display, waiting_text
from agentloop_console.failures import error_message
from agentloop_console.figures import summary_line
from agentloop_console.inputs import PromptPart, read_schema, read_transcript
from agentloop_console.options import AgentOptions
from agentloop_console.terminal import is_interactive, note, one_line
from agentloop_console.waiting import Decisions, WaitingCall, waiting_calls

_ADVICE = {
    Status.TRUNCATED: "The answer was cut off. Raise --max-tokens for a longer one.",
    Status.TOKEN_LIMIT: "Ask for less at a time, or raise --max-tokens.",
    Status.ITERATION_LIMIT: "Raise --max-iterations to allow more.",
    Status.DEADLINE_EXCEEDED: "Raise --deadline to allow more time.",
    Status.SPEND_LIMIT: "Raise --spend-tokens or --spend-usd to allow more.",
}


@dataclass
class TurnResult:
    """A turn: one run, and one more after each round of approvals."""

    summaries: list[ConversationSummary] = field(default_factory=list)
    result: ConversationResult[Any] | None = None
    error: BaseException | None = None

    @property
    def waiting(self) -> list[WaitingCall]:
        """The calls that wait for a decision or a result."""
        paused = self.error.transcript if isinstance(self.error, ApprovalRequired) else None
        return list(waiting_calls(paused)) if paused else []

    def print_status(self) -> None:
        """Say on stderr what went wrong, if anything did, and what the turn took."""
        if isinstance(self.error, Exception) and not self.waiting:
            note(f"Error: {error_message(self.error)}", fg="red")
        elif isinstance(self.error, SystemExit):
            note("Error: A hook called sys.exit. Make it raise an exception.", fg="red")
        for each in self.waiting:
            wanted = "approval" if each.waits_for == "approval" else "a result"
            line = f"Waiting for {wanted} ({one_line(each.call.id)}): {waiting_text(each)}"
            note(line, fg="yellow")
        if advice := _ADVICE.get(self.summaries[-1].status):
            note(advice, fg="yellow")
        note(one_line(summary_line(self.summaries)))


@dataclass
class Session:
    """A conversation and its agent. It is `saved` once the store has it."""

    agent: Agent
    options: AgentOptions
    archive: Archive | None
    id: str
    transcript: Transcript
    saved: bool

    def turn(
        self, prompt: Sequence[PromptPart], screen: TextIO | None, decisions: Decisions
    ) -> TurnResult:
        """Answer `prompt`, or with none go on. A person who is present decides on waiting calls."""
        if not prompt:
            self._check_pending(decisions)
        outcome = TurnResult()
        self._run(prompt, screen, decisions, outcome)
        while outcome.waiting and is_interactive() and (decisions := _ask(outcome.waiting)):
            self._run((), screen, decisions, outcome)
        return outcome

    def command(self, name: str, *arguments: str) -> str:
        """The command line that does `name` to this conversation."""
        location = self.archive and self.archive.location
        words = ["agentloop", name, self.id, *arguments]
        if location:
            words[3:3] = ["--store", location]
        return one_line(shlex.join(words))

    def has_work(self) -> bool:
        """Whether the conversation can go on without a new message."""
        return bool(self.transcript.inbox) or any(
            last.role == "user"
            or last.tool_calls
            or last.interrupted
            or last.stop_reason == "paused"
            for last in self.transcript.messages[-1:]
        )

    def _check_pending(self, decisions: Decisions) -> None:
        """A call must not be lost to "unknown tool" only because its tools were not given."""
        began_by = self.transcript.identity and self.transcript.identity.agent_name
        if self.options.agent and began_by == self.agent.name:
            return  # its own agent, whose handoffs and tool sources have more tools than `plan`
        for call in self.transcript.pending_tool_calls():
            decision = decisions.get(call.id)
            needs_tool = decision is not False and not isinstance(decision, Result)
            if needs_tool and call.tool_name not in self.agent.plan.tools:
                raise ConfigurationError(
                    f"A call of {call.tool_name!r} is waiting, and there is no such tool here. "
                    f"Give it with --tools, --mcp or --agent, "
                    f"or give --deny {shlex.quote(call.id)}."
                )

    def _run(
        self,
        prompt: Sequence[PromptPart],
        screen: TextIO | None,
        decisions: Decisions,
        outcome: TurnResult,
    ) -> None:
        if prompt and not self.saved:
            self.transcript.add_user_message(prompt)
        stream = self.agent.stream(
            (prompt or Transcript()) if self.saved else self.transcript,
            conversation_id=self.id,
            decisions=decisions,
            output_type=self.options.output_schema,  # type: ignore[arg-type]
        )
        display, kept = Display(screen), False
        try:
            with stream:
                for event in stream:
                    # By its second event the run holds the conversation, and has stored it.
                    if not (kept or isinstance(event, events.ConversationStarted)):
                        kept = self._keep()
                    display.show(event)
            outcome.result, outcome.error = stream.result, None
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            if stream.summary is None or isinstance(error, BrokenPipeError):
                raise
            if isinstance(error, ApprovalRequired) and not kept:
                self._keep()
            outcome.error = error
            display.stop(error)
        self.transcript = stream.transcript if stream.transcript.messages else self.transcript
        outcome.summaries += filter(None, [stream.summary])

    def _keep(self) -> bool:
        if self.archive:
            self.saved = True
            self.archive.save_options(self.id, self.options)
        return True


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
        conversation_id, earlier, saved = os.urandom(12).hex(), AgentOptions(), False
        archive = None if no_save else stack.enter_context(Archive(store))
        if transcript is None:
            if archive is None:
                raise ConfigurationError(
                    "A saved conversation must record what runs in it: leave out --no-save."
                )
            conversation_id, saved = archive.find(name or "").id, True
            transcript = archive.store.load(conversation_id)
            earlier = earlier if fresh else _saved_options(archive, conversation_id)
        if not keep_schema:
            earlier = earlier.model_copy(update={"output_schema": None})
        options = earlier.updated({**given, "output_schema": schema and read_schema(schema)})
        agent = options.open_agent(stack, archive.store if archive else None)
        yield Session(agent, options, archive, conversation_id, transcript, saved)


def _saved_options(archive: Archive, conversation_id: str) -> AgentOptions:
    if (options := archive.load_options(conversation_id)) is None:
        note("This conversation has no saved options: it gets only those given now.", fg="yellow")
    return options or AgentOptions()


def _ask(waiting: Sequence[WaitingCall]) -> Decisions:
    """A decision on each call, or on none after Ctrl-C."""
    decisions: dict[str, Decision] = {}
    try:
        for each in waiting:
            note(f"The model asks to run {waiting_text(each)}", fg="yellow")
            if each.waits_for == "result":
                decisions[each.call.id] = Result(click.prompt("Its result", err=True))
                continue
            decisions[each.call.id] = click.confirm("Allow it?", err=True) or Deny(
                click.prompt("Tell the model why, or press Enter", "", show_default=False, err=True)
            )
    except click.Abort:
        note("")
        return {}
    return decisions
