"""The command `serve`: an agent for a chat window, on this machine alone."""

import os
import socket
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from agentloop import Agent
from agentloop.errors import ConfigurationError
from agentloop_console.archive import Archive
from agentloop_console.failures import plugin_missing
from agentloop_console.options import AgentOptions
from agentloop_console.terminal import note

if TYPE_CHECKING:
    from starlette.types import ASGIApp

HOST = "127.0.0.1"
OWNER = "developer"
SHUTDOWN_SECONDS = 1


def serve(
    port: int,
    static: str | None,
    origin: tuple[str, ...],
    store: str | None,
    no_save: bool,
    attach: tuple[str, ...],
    **given: Any,
) -> None:
    """Serve until Ctrl-C."""
    try:
        import agentloop_web  # noqa: F401
        import uvicorn
    except ModuleNotFoundError:
        raise plugin_missing("serve", "web") from None
    if attach:
        raise ConfigurationError("serve takes no --attach. Attach files in the chat window.")
    with ExitStack() as stack:
        if no_save:  # a reloaded page needs a store all the same
            store = os.path.join(stack.enter_context(TemporaryDirectory()), "chats.db")
        archive = stack.enter_context(Archive(store))
        agent, _ = AgentOptions().updated(given).open_agent(stack, archive.store)
        app = _app(agent, static, origin)
        try:
            listener = stack.enter_context(socket.create_server((HOST, port)))
        except OSError:
            raise ConfigurationError(f"The port {port} is not free. Give another --port.") from None
        # asyncio leaves this off on a socket that it did not make, and each token would wait.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://{HOST}:{listener.getsockname()[1]}"
        note(f"Serving {url}/chat/ai-sdk and {url}/chat/ag-ui")
        if static:
            note(f"The page is at {url}/")
        settings = uvicorn.Config(
            app, log_config=None, access_log=False, timeout_graceful_shutdown=SHUTDOWN_SECONDS
        )
        uvicorn.Server(settings).run([listener])


def _app(agent: Agent, static: str | None, origins: tuple[str, ...]) -> "ASGIApp":
    from agentloop_web import ChatApp, User
    from starlette.applications import Starlette
    from starlette.middleware.cors import CORSMiddleware
    from starlette.middleware.trustedhost import TrustedHostMiddleware
    from starlette.staticfiles import StaticFiles

    chat = ChatApp(
        agent,
        identify=lambda request: User(OWNER),
        allowed_origins=origins,
        # The next `serve` may be of another program, so it takes up only what a page asks for.
        recovery_seconds=None,
        shutdown_seconds=SHUTDOWN_SECONDS,
    )
    app = Starlette(lifespan=chat.lifespan)
    app.mount("/chat", chat)
    if static:
        app.mount("/", StaticFiles(directory=static, html=True))
    shared = CORSMiddleware(app, origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    # Nobody signs in here, and a stranger's site could point its own name at this address.
    return TrustedHostMiddleware(shared, [HOST, "localhost"])
