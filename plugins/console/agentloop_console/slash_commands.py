"""The commands of `chat`. A line that looks like one is never sent to the model."""

import re
from collections.abc import Callable
from typing import NamedTuple

from agentloop import Transcript
from agentloop.errors import ConfigurationError
from agentloop_console.figures import by_model, cost, estimated, pluralize, spent_line, total_of
from agentloop_console.session import Session
from agentloop_console.terminal import note, one_line, table

KEYS = (
    "Enter sends, and Alt-Enter adds a line.\n"
    "During a turn, type to steer it, or stop it with Ctrl-C.\n"
    "To send a line that starts like a command, double its slash."
)


class Command(NamedTuple):
    """One command. Those without a function are carried out by the chat itself."""

    function: Callable[[Session, str], None] | None
    argument: str
    help: str


def is_command(line: str) -> bool:
    """Whether the line's first word is a slash and a name. A path, such as /etc/hosts, is not."""
    return bool(re.match(r"\s*/(?!/)[^\s/]*(\s|$)", line))


def unescaped(line: str) -> str:
    """The message that a line stands for. In "//help", the first slash only says to send it."""
    is_escaped = re.match(r"//\S", line) and is_command(line[1:])
    return line[1:] if is_escaped else line


def parse(line: str) -> tuple[str, str]:
    """A command's name and argument."""
    name, *rest = line.split(maxsplit=1)
    name, argument = ALIASES.get(name.lower(), name.lower()), "".join(rest).strip()
    if name not in COMMANDS:
        raise ConfigurationError(
            f"{one_line(name, 40)} is no command, and was not sent: see /help."
        )
    if argument and not COMMANDS[name].argument:
        raise ConfigurationError(f"{name} takes nothing after it.")
    return name, argument


def _help(session: Session, argument: str) -> None:
    rows = [(f"{name} {each.argument}", each.help) for name, each in COMMANDS.items()]
    table([("COMMAND", "DOES"), *rows])
    note(KEYS)


def _model(session: Session, model: str) -> None:
    if model:
        session.switch_model(model)
    describe_model(session)


def describe_model(session: Session) -> None:
    """Say who answers."""
    client, other = session.agent.client, session.transcript.agent
    model = one_line(f"{client.name}:{client.model}")
    if other in (None, session.agent.name):
        note(f"Talking to {model}.")
    else:
        note(f"Talking to {one_line(other or '')}, on its own model. The first agent has {model}.")


def _cost(session: Session, argument: str) -> None:
    if not (charges := [estimated(each) for each in session.transcript.charges]):
        note("Nothing has been spent yet.")
        return
    rows = [("MODEL", "TOKENS IN", "CACHED", "OUT", "COST")]
    for model, its_charges in by_model(charges):
        usage = (totals := total_of(its_charges)).usage
        counts = usage.total_input_tokens, usage.cache_read_tokens or 0, usage.output_tokens
        sent, cached, output = (f"{count:,}" for count in counts)
        rows.append((model, sent, cached, output, cost(totals)))
    table(rows)
    note(f"In all, with sub-agents and failed attempts: {spent_line(total_of(charges))}.")


def _clear(session: Session, argument: str) -> None:
    _leave_for(session, Transcript())
    note("This is a new conversation.")


def _fork(session: Session, count: str) -> None:
    messages = session.transcript.messages
    prompts = [place for place, message in enumerate(messages) if message.written_by_user]
    if not prompts:
        raise ConfigurationError("There is nothing to fork yet.")
    if not (re.fullmatch("[0-9]{0,9}", count) and (back := int(count or 0)) <= len(prompts)):
        raise ConfigurationError(f"/fork takes a number of your messages, up to {len(prompts)}.")
    end = prompts[-back] if back else len(messages)
    fork = session.transcript.fork(messages[end - 1].id) if end else Transcript()
    # The original can still run its pending calls, and they must not run twice.
    for result in fork.closing_results():
        fork.apply(result)
    _leave_for(session, fork)
    without = f", from {pluralize(back, 'turn')} ago" if back else ""
    note(f"This is a copy of the conversation{without}.")


def _leave_for(session: Session, transcript: Transcript) -> None:
    if session.saved:
        note(f"To go back: {session.command('chat')}")
    session.start_over(transcript)


ALIASES = {"/quit": "/exit", "/?": "/help"}
COMMANDS = {
    "/help": Command(_help, "", "List these commands."),
    "/model": Command(_model, "[PROVIDER[:MODEL]]", "Show the model, or go on with another."),
    "/cost": Command(_cost, "", "Show this conversation's tokens and cost."),
    "/clear": Command(_clear, "", "Start a new conversation."),
    "/fork": Command(_fork, "[N]", "Go on in a copy, without your last N messages."),
    "/continue": Command(None, "", "Go on with a turn that was stopped, failed or waits."),
    "/exit": Command(None, "", "Leave. So does Ctrl-D."),
}
