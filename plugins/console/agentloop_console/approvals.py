"""Asks the person at the terminal about the calls that wait."""

import json
import shutil
from collections.abc import Iterator, Sequence
from typing import Any

import click

from agentloop import Allow, Deny, Result
from agentloop.decisions import Decision
from agentloop_console.display import waiting_text
from agentloop_console.figures import duration, pluralize
from agentloop_console.terminal import as_json, note, one_line, plain
from agentloop_console.waiting import Decisions, WaitingCall

QUESTION = "Allow it? [y]es, [n]o, [e]dit, [a]lways"
_ANSWERS = {word[:end]: word for word in ("yes", "no", "edit", "always") for end in (1, None)}


class Approvals:
    """Remembers, until the command ends, the tools that the user has allowed for good."""

    def __init__(self) -> None:
        self._always: set[tuple[str | None, ...]] = set()

    def allows_all(self, waiting: Sequence[WaitingCall]) -> bool:
        """Whether these calls can be decided without a question."""
        return all(map(self._is_allowed, waiting))

    def decide(self, waiting: Sequence[WaitingCall]) -> Decisions:
        """A decision on each call, or on none after Ctrl-C."""
        try:
            return {each.call.id: self._is_allowed(each) or self._ask(each) for each in waiting}
        except (click.Abort, KeyboardInterrupt, EOFError):
            note("")
            return {}

    def confirm_going_on(self, model_calls: int, seconds: float) -> bool:
        """Ask whether a turn that has run unasked for as long as one run may should go on."""
        taken = f"{pluralize(model_calls, 'model call')} and {duration(seconds)}"
        try:
            return click.confirm(f"This turn has gone on for {taken} unasked. Go on?", err=True)
        except click.Abort:
            note("")
            return False

    def _is_allowed(self, waiting: WaitingCall) -> bool:
        return waiting.waits_for == "approval" and waiting.tool in self._always

    def _ask(self, waiting: WaitingCall) -> Decision:
        _show("The model asks to run", waiting)
        if waiting.waits_for == "result":
            return Result(click.prompt("Its result", err=True))
        decision: Decision = True
        while (answer := _read_answer()) == "edit":
            arguments = {name: _edited(name, old) for name, old in waiting.call.arguments.items()}
            if arguments != waiting.call.arguments:
                waiting = waiting._replace(call=waiting.call.with_arguments(arguments))
                decision = Allow(arguments=arguments)
            _show("It is now", waiting)
        if answer == "no":
            question = "Tell the model why, or press Enter"
            return Deny(click.prompt(question, "", show_default=False, err=True))
        if answer == "always":
            self._always.add(waiting.tool)
        return decision


def _read_answer() -> str:
    """There is no default, since the user may still be typing a message when this is asked."""
    while (typed := click.prompt(QUESTION, err=True).strip().lower()) not in _ANSWERS:
        note("Answer y, n, e or a. With a, this tool is not asked about again until you leave.")
    return _ANSWERS[typed]


def _show(lead: str, waiting: WaitingCall) -> None:
    """All of a call, never cut: on one line if it fits, and else one argument after another."""
    line = f"{lead} {waiting_text(waiting)}"
    if len(line) <= (width := shutil.get_terminal_size().columns):
        note(line, fg="yellow")
        return
    names = " > ".join([*waiting.within, waiting.call.tool_name])
    note(f"{lead} {one_line(names)}, with:", fg="yellow")
    for name, value in waiting.call.arguments.items():
        line = one_line(f"  {name}: {json.dumps(value, ensure_ascii=False)}")
        if len(line) <= width and "\\n" not in line:
            note(line, reset=True)
        else:
            note("\n".join([f"  {one_line(name)}:", *_value_lines(value, width)]), reset=True)


def _value_lines(value: Any, width: int) -> Iterator[str]:
    """Each row has a margin, also where a long line wraps, so no text can pass for our own."""
    from rich.cells import chop_cells

    text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
    for line in map(one_line, text.split("\n")):
        first, *wrapped = chop_cells(line, max(width - 4, 20)) or [""]
        yield f"  │ {first}"
        yield from (f"  ┊ {row}" for row in wrapped)


def _edited(name: str, value: Any) -> Any:
    """Text is edited as it is, unless some of it would be invisible. All else is edited as JSON."""
    from agentloop_console.keyboard import line_editor

    if isinstance(value, str) and plain(value) == value and "\r" not in value:
        return line_editor().prompt(f"{one_line(name)}: ", default=value)
    text = as_json(value)
    while True:
        text = line_editor().prompt(f"{one_line(name)} (JSON): ", default=text)
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            note(f"That is not valid JSON: {error}.", fg="red")
