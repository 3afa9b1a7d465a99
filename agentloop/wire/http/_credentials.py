"""Asks an endpoint's source of credentials, and finds the secrets in what it gives."""

import re
from base64 import b64decode
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from inspect import isawaitable
from urllib.parse import unquote

from agentloop.errors import AgentLoopError, AuthError
from agentloop.waiting import Overdue, Waiter
from agentloop.wire.http._transport import HttpRequest

Credentials = Callable[[HttpRequest], Mapping[str, str] | Awaitable[Mapping[str, str]]]

_PARAMETER_VALUE = re.compile(r"""=\s*(?:"([^"]*)"|([^\s,;&"]+))""")


async def ask(source: Callable[[], object], waiter: Waiter, deadline: float) -> object:
    """Call a source, sync or async. A sync one may block, so it never runs on an event loop."""
    try:
        answer = source() if waiter.blocking else await waiter.run(source)
        return await waiter.resolve(answer, deadline) if isawaitable(answer) else answer
    except (AgentLoopError, Overdue):
        raise
    except Exception as error:  # its text may hold a credential that we have never seen
        message = f"Getting the credentials failed with {type(error).__name__}."
        raise AuthError(message, phase="connect", request_sent=False) from None


def secrets_within(value: str) -> Iterator[str]:
    """Each piece of a header's value that a server might echo by itself.

    Those are its last word, the value of each parameter or cookie, and the halves of a pair such
    as Basic's `user:password`.
    """
    words = value.split()
    pieces = [*words[-1:], *(quoted or bare for quoted, bare in _PARAMETER_VALUE.findall(value))]
    if len(words) == 2 and words[0].lower() == "basic":
        with suppress(ValueError):
            pieces.append(b64decode(words[1]).decode())
    for piece in (each.strip("\"'") for each in pieces):
        yield from (piece, unquote(piece), *piece.split(":", 1))
