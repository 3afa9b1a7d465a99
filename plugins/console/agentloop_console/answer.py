"""The `run` and `resume` commands: one turn, its answer on stdout, and its status as exit code."""

import sys
from collections.abc import Sequence
from typing import Any, TextIO

from agentloop.errors import ConfigurationError
from agentloop_console.failures import EXIT_CODES, error_message, exit_code
from agentloop_console.inputs import PromptPart, read_prompt
from agentloop_console.screen import Screen
from agentloop_console.session import Session, TurnResult, open_session
from agentloop_console.terminal import as_json, note, reserved_stdout, say
from agentloop_console.waiting import Decisions, Pairs, read_decisions

Arguments = tuple[str, ...]


def run(*, prompt: Arguments, attach: Arguments, json: bool, **options: Any) -> None:
    """Start a conversation."""
    if not (pieces := read_prompt(prompt, attach, piped=True)):
        raise ConfigurationError('Give a prompt, as in agentloop run "Hello", or pipe one in.')
    with reserved_stdout() as out, open_session(None, **options) as session:
        code = _answer(session, pieces, {}, out, json)
    sys.exit(code)


def resume(
    *,
    id: str,
    prompt: Arguments,
    attach: Arguments,
    approve: Arguments,
    deny: Arguments,
    edit: Pairs,
    result: Pairs,
    json: bool,
    **options: Any,
) -> None:
    """Go on with a conversation."""
    # Stray input, as in a shell loop, must not become a message that cancels the waiting calls.
    pieces = read_prompt(prompt, attach, piped=bool(prompt))
    decisions = read_decisions(approve=approve, deny=deny, edit=edit, result=result)
    if pieces and decisions:
        raise ConfigurationError("Decide on the waiting calls first, and then send the message.")
    with reserved_stdout() as out, open_session(id, keep_schema=not pieces, **options) as session:
        if not (pieces or session.has_work()):
            raise ConfigurationError("This conversation has nothing left to do: add a prompt.")
        code = _answer(session, pieces, decisions, out, json)
    sys.exit(code)


def _answer(
    session: Session, prompt: Sequence[PromptPart], decisions: Decisions, out: TextIO, json: bool
) -> int:
    """Take one turn, print its answer, and return the exit code."""
    typed = session.options.output_schema is not None
    live = out.isatty() and not (json or typed)
    turn = session.turn(prompt, Screen(out if live else None), decisions)
    result, status = turn.result, turn.summaries[-1].status
    output = result.output if result and typed and status == "completed" else None
    if json:
        say(as_json(_record(session, turn, output)), file=out)
    elif output is not None:
        say(as_json(output), file=out)
    elif result and result.text and not live:
        say(result.text.removesuffix("\n"), file=sys.stderr if typed else out)
    turn.print_status()
    _print_next_step(session, turn)
    return exit_code(turn.error) if turn.error and status == "error" else EXIT_CODES[status]


def _record(session: Session, turn: TurnResult, output: object) -> dict[str, Any]:
    return {
        "id": session.id if session.saved else None,
        "status": turn.summaries[-1].status,
        "text": turn.result.text if turn.result else None,
        "output": output,
        "error": error_message(turn.error) if isinstance(turn.error, Exception) else None,
        "waiting": [each.as_json() for each in turn.waiting],
        "summary": turn.summaries[-1].model_dump(mode="json"),
    }


def _print_next_step(session: Session, turn: TurnResult) -> None:
    if turn.waiting and session.saved:
        options = [word for each in turn.waiting for word in each.option]
        note(f"To allow it (or else use --deny): {session.command('resume', *options)}")
    elif turn.waiting:
        note("Nothing was saved. To approve calls, run in a terminal or without --no-save.")
    elif turn.error and session.saved and session.has_work():
        note(f"To go on: {session.command('resume')}")
