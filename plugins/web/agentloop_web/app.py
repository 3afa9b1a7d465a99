"""The ASGI app: its settings, its routes and its lifespan."""

import asyncio
import inspect
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from contextvars import Context
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from agentloop import Agent
from agentloop.errors import ConfigurationError
from agentloop.record import Json
from agentloop.store.database import DatabaseStore
from agentloop_web import actions, agui, ai_sdk, http, view
from agentloop_web.chats import Chat, ChatStore, User
from agentloop_web.recovery import Recovery
from agentloop_web.runs import Runs
from agentloop_web.state import ChatState
from agentloop_web.stream import ChatStream
from agentloop_web.submissions import checked_id

Identify = Callable[[Request], User | Awaitable[User | None] | None]

_AI_SDK_HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}


class ChatApp:
    """Serves an agent to the Vercel AI SDK's clients at /ai-sdk, and to AG-UI's at /ag-ui.

    Args:
        agent: It needs a `store`. Agents that share one need different names.
        identify: Turns a request into a `User`, sync or async. To refuse the request, it returns
            None or raises an `HTTPException`.
        deps_for: Gives an owner's `deps`, sync or async, to resume a run with no request at hand.
            Without it, a run that had `deps` is resumed when its owner next connects.
        allowed_origins: Other sites whose pages may call, such as "https://app.example.com".
        max_body_bytes: A larger request is refused with 413.
        recovery_seconds: How often to look for the runs that other servers have left. With None,
            a run is resumed only when its owner connects.
        shutdown_seconds: How long a reply or a tool that is under way may take at shutdown.
    """

    def __init__(
        self,
        agent: Agent,
        *,
        identify: Identify,
        deps_for: Callable[[str], object] | None = None,
        allowed_origins: Iterable[str] = (),
        max_body_bytes: int = 10_000_000,
        recovery_seconds: float | None = 5.0,
        shutdown_seconds: float = 20.0,
    ) -> None:
        if not isinstance(store := getattr(agent, "store", None), DatabaseStore):
            raise ConfigurationError(
                "ChatApp needs an agent with a store, such as store=SQLiteStore('chats.db')."
            )
        if not callable(identify):
            raise ConfigurationError("identify must be a function from a request to a User.")
        _check_positive(
            max_body_bytes=max_body_bytes,
            recovery_seconds=1 if recovery_seconds is None else recovery_seconds,
            shutdown_seconds=shutdown_seconds,
        )
        self._identify, self._origins = identify, _checked_origins(allowed_origins)
        self._recovery_seconds, self._shutdown_seconds = recovery_seconds, shutdown_seconds
        self._store, self._runs = ChatStore(store, agent.name), Runs(agent)
        self._recovery = Recovery(self._store, self._runs, deps_for and partial(_call, deps_for))
        self._search: asyncio.Task[None] | None = None
        self._app = Starlette(
            routes=self._routes(agent),
            exception_handlers=http.EXCEPTION_HANDLERS,
            lifespan=self.lifespan,
            max_body_size=max_body_bytes,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve a request."""
        if not self._runs.is_closing:
            self._keep_searching()
        await self._app(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Resume the runs that other servers leave, and at the end hand over this one's.

        A mounted app's lifespan is not run for it, so pass this on: `FastAPI(lifespan=...)`.
        """
        self._runs.is_closing = False
        search = self._keep_searching()
        try:
            yield
        finally:
            search.cancel()
            await self._runs.shut_down(self._shutdown_seconds)

    def _keep_searching(self) -> asyncio.Task[None]:
        """A request begins the search too, in case nobody runs the lifespan."""
        if self._search is None or self._search.done():
            searching = self._recovery.repeat(self._recovery_seconds)
            self._search = asyncio.create_task(searching, context=Context())
        return self._search

    def _routes(self, agent: Agent) -> list[Route]:
        server_tools = {name for name, tool in agent.plan.tools.items() if not tool.external}
        post = partial(Route, methods=["POST"])
        return [
            post("/ai-sdk", partial(self._post, ai_sdk.AISDKPost, _AI_SDK_HEADERS)),
            Route("/ai-sdk/{chat}/messages", partial(self._history, ai_sdk.history)),
            Route("/ai-sdk/{chat}/stream", self._join),
            post("/ai-sdk/{chat}/stop", self._stop),
            post("/ag-ui", partial(self._post, partial(agui.AGUIPost, server_tools), {})),
            Route("/ag-ui/{chat}/messages", partial(self._history, agui.history)),
            post("/ag-ui/{chat}/stop", self._stop),
        ]

    async def _user(self, request: Request) -> User:
        http.refuse_other_sites(request, self._origins)
        if (user := await _call(self._identify, request)) is None:
            raise HTTPException(401, "Sign in first.")
        if not isinstance(user, User):
            raise ConfigurationError(f"identify must return a User, not {type(user).__name__}.")
        return user

    async def _named_chat(self, request: Request) -> Chat:
        user = await self._user(request)
        return Chat(self._store, user, checked_id(request.path_params["chat"], "chat"))

    async def _post(
        self,
        protocol: Callable[[Any], ai_sdk.AISDKPost | agui.AGUIPost],
        headers: dict[str, str],
        request: Request,
    ) -> Response:
        user = await self._user(request)
        post = await http.read_post(request, protocol)
        submission = post.submission
        submission.key = request.headers.get("idempotency-key") or submission.key
        chat = Chat(self._store, user, checked_id(submission.chat_id, "chat"))
        stream = post.stream(*await actions.submit(self._runs, chat, submission))
        return http.event_stream(stream, self._runs.watch(chat), headers)

    async def _history(
        self, render: Callable[[ChatState], list[Json]], request: Request
    ) -> Response:
        chat = await self._named_chat(request)
        await chat.load_newest()
        text = view.encode(render(chat.state()))
        return Response(text, media_type="application/json", headers=http.PRIVATE)

    async def _join(self, request: Request) -> Response:
        """An answer that has ended is sent too, since it may have ended a moment ago."""
        chat = await self._named_chat(request)
        await chat.load_newest()
        if not chat.prompts():
            return Response(status_code=204, headers=http.PRIVATE)
        stream = ChatStream(ai_sdk.AISDKWriter(), ai_sdk.resumed_span(chat.transcript))
        return http.event_stream(stream, self._runs.watch(chat), _AI_SDK_HEADERS)

    async def _stop(self, request: Request) -> Response:
        await actions.stop(self._runs, await self._named_chat(request))
        return Response(status_code=204)


async def _call(function: Callable[[Any], Any], argument: object) -> Any:
    """A sync function may block on a database, so it gets a thread."""
    if inspect.iscoroutinefunction(function):
        return await function(argument)
    result = await run_in_threadpool(function, argument)
    return await result if inspect.isawaitable(result) else result


def _check_positive(**settings: object) -> None:
    for name, value in settings.items():
        if not (isinstance(value, int | float) and value > 0):
            raise ConfigurationError(f"{name} must be a number above 0, not {value!r}.")


def _checked_origins(origins: Iterable[str]) -> frozenset[str]:
    given = frozenset([origins] if isinstance(origins, str) else origins)
    for origin in given:
        if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            raise ConfigurationError(
                f"{origin!r} is no origin. Give a scheme and a host, as in 'https://example.com'."
            )
    return given
