"""Checks the arguments that a guard or a person puts in place of a call's own.

They see converted values, and what they give is converted in its turn. A validator need not give
the same twice: it may turn dollars into cents, or hide a secret.
"""

import json
from typing import Any

from agentloop.errors import ToolError
from agentloop.loop._run import Run
from agentloop.record import Json
from agentloop.tools import CheckedCall
from agentloop.transcript import ToolCallPart


async def check_edit(
    run: Run, call: ToolCallPart, checked: CheckedCall, arguments: Json
) -> tuple[ToolCallPart, CheckedCall]:
    """The edited call and its check. Raises `ToolError` if the edit is invalid or ambiguous."""
    shown = checked.complete.arguments
    edited = call.with_arguments(_with_kept_as_written(arguments, shown, call.arguments))
    result = await run.runtime.check_call(edited)
    converted = result.complete.arguments
    new = [k for k, v in arguments.items() if v not in (shown.get(k), call.arguments.get(k))]
    for name in [name for name in new if converted.get(name) != edited.arguments[name]]:
        once = _with_kept_as_written(converted[name], shown.get(name), call.arguments.get(name))
        twice = await run.runtime.check_call(edited.with_arguments(edited.arguments | {name: once}))
        if twice.complete.arguments[name] != converted[name]:
            raise ToolError(
                f"The tool converts {name} anew each time, so an edit of it is ambiguous."
            )
    return edited, result


def _with_kept_as_written(edit: Any, shown: Any, written: Any) -> Any:
    """`edit`, with what was written in place of each value that it left as it was shown."""
    if all(isinstance(each, dict) for each in (edit, shown, written)):
        return {
            key: _with_kept_as_written(value, shown.get(key), written.get(key, value))
            for key, value in edit.items()
            if key in written or key not in shown or value != shown[key]  # or it is a default
        }
    if all(isinstance(each, list) for each in (edit, shown, written)) and len(shown) == len(
        written
    ):
        if len(edit) == len(shown):
            return list(map(_with_kept_as_written, edit, shown, written))
        return [written[shown.index(value)] if value in shown else value for value in edit]
    is_only_decoded = written == json.dumps(shown, default=str)
    return written if edit == shown and not is_only_decoded else edit
