"""Passes a server's questions to the user's function, and its answers back."""

import asyncio
import inspect
import logging
from collections.abc import Mapping
from typing import Any

from mcp import types

from agentloop.waiting import AsyncioWaiter
from agentloop_mcp.questions import Answer, Question
from agentloop_mcp.settings import ConnectionSettings

logger = logging.getLogger("agentloop.mcp")


async def elicit(
    server: str, settings: ConnectionSettings, context: object, params: types.ElicitRequestParams
) -> types.ElicitResult:
    """The SDK's callback. If the function fails, the server learns only that nobody answered."""
    if isinstance(params, types.ElicitRequestURLParams):
        question = Question(server, params.message, url=params.url)
    else:
        question = Question(server, params.message, params.requested_schema)
    try:
        return _result(question, await call_back(settings, settings.on_question, question))
    except Exception:
        logger.exception("on_question failed on a question of the MCP server %s.", server)
        return types.ElicitResult(action="cancel")


async def call_back(settings: ConnectionSettings, function: Any, argument: object) -> Any:
    """Call a user's function. It may block, or need the loop on which the servers were opened."""
    result = await AsyncioWaiter().run(lambda: function(argument))
    if not inspect.isawaitable(result):
        return result

    async def finish() -> Any:
        return await result

    loop = settings.loop or asyncio.get_running_loop()
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(finish(), loop))


def _result(question: Question, answer: Answer) -> types.ElicitResult:
    if answer is None or answer is False:
        return types.ElicitResult(action="cancel" if answer is None else "decline")
    if not (answer is True or isinstance(answer, Mapping)):
        raise TypeError("on_question must return a mapping, True, False or None.")
    if question.url:
        return types.ElicitResult(action="accept")
    values = {name: schema.get("default") for name, schema in question.fields.items()}
    values |= {} if answer is True else answer
    content = {name: value for name, value in values.items() if value is not None}
    return types.ElicitResult(action="accept", content=content)
