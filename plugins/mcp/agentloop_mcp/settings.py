"""What `MCPServers` was told about how to connect, as each connection needs it."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from agentloop_mcp.questions import OnQuestion

SignIn = bool | Callable[[str], object]


@dataclass(frozen=True)
class ConnectionSettings:
    """`loop` is the one on which the servers were opened, if that was with `async with`."""

    start_seconds: float = 60.0
    on_question: OnQuestion | None = None
    sign_in: SignIn = False
    auth: Mapping[str, Any] = field(default_factory=dict, repr=False)
    loop: asyncio.AbstractEventLoop | None = None
