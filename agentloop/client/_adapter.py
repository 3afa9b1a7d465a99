"""Makes a `Client` of any object that has a name, a model and `complete`."""

from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing
from typing import Any

from agentloop.client._client import Call, Client, Steps, deltas_of
from agentloop.errors import ConfigurationError, ProviderError, ProviderTimeout, ResponseInvalid
from agentloop.events import ClientEvent
from agentloop.provider import LLMClient, ModelRequest, ModelResponse, supported_hosted_tools
from agentloop.tools import schema_in_prompt
from agentloop.waiting import Overdue


def as_client(client: LLMClient) -> Client:
    """`client`, with whatever it lacks filled in."""
    if isinstance(client, Client):
        return client
    if missing := [name for name in ("name", "model", "complete") if not hasattr(client, name)]:
        raise ConfigurationError(
            f"This {type(client).__name__} is no LLMClient: it lacks {', '.join(missing)}. "
            "Make one with build_client(Settings.from_env(os.environ, model=...))."
        )
    return _Adapted(client)


class _Adapted(Client):
    """Uses the best method that a client has, on a thread or task so that the deadline holds."""

    def __init__(self, client: Any) -> None:
        self._client, self.name, self.model = client, client.name, client.model
        self.hosted_tools = supported_hosted_tools(client)
        self.reports_cost = getattr(client, "reports_cost", False)
        self.offline = getattr(client, "offline", False)

    async def exchange(self, request: ModelRequest, call: Call) -> Steps:
        self.check(request)
        if not getattr(self._client, "native_output", False):
            request = schema_in_prompt(request)
        streams = ["stream", "astream"] if call.waiter.blocking else ["astream", "stream"]
        plain = ["complete"] if call.waiter.blocking else ["acomplete", "complete"]
        wanted = streams + plain if call.stream else plain
        method = next(name for name in wanted if callable(getattr(self._client, name, None)))
        source = (self._async if method.startswith("a") else self._blocking)(method, request)
        step, heard_at = None, call.now()
        try:
            flow = call.waiter.iterate(source, lambda: call.give_up_at(heard_at))
            async with aclosing(flow) as steps:
                async for step in steps:
                    heard_at = call.now()
                    if isinstance(step, ModelResponse):
                        for delta in deltas_of(step) if call.stream and method in plain else ():
                            yield delta
                        yield self._with_names(step)
                    elif isinstance(step, ClientEvent):
                        yield step
        except Overdue:
            message = f"{self.name} did not answer in time."
            raise ProviderTimeout(message, provider=self.name) from None
        except ProviderError as error:
            if error.usage:  # the names say whose price applies
                error.provider, error.model = error.provider or self.name, error.model or self.model
            raise
        if not isinstance(step, ModelResponse):
            message = f"{self.name} returned {type(step).__name__}, not a ModelResponse."
            raise ResponseInvalid(message, provider=self.name)

    def _with_names(self, response: ModelResponse) -> ModelResponse:
        if response.provider and response.model:
            return response
        names = {"provider": response.provider or self.name, "model": response.model or self.model}
        return response.model_copy(update=names)

    def _blocking(self, method: str, request: ModelRequest) -> Generator[object, None, None]:
        if method == "complete":
            yield self._client.complete(request)
            return
        with self._client.stream(request) as stream:
            yield from stream
        yield stream.result

    async def _async(self, method: str, request: ModelRequest) -> AsyncGenerator[object, None]:
        if method == "acomplete":
            yield await self._client.acomplete(request)
            return
        async with self._client.astream(request) as stream:
            async for event in stream:
                yield event
        yield stream.result

    def close(self) -> None:
        if hasattr(self._client, "close"):
            self._client.close()

    async def aclose(self) -> None:
        if hasattr(self._client, "aclose"):
            await self._client.aclose()
        else:
            self.close()
