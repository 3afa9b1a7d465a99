"""The objects that `stream` and `astream` return: two faces of one async generator."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Generic, Self, TypeVar

from agentloop.errors import AgentLoopError
from agentloop.waiting._waiters import drive

Item = TypeVar("Item")
Result = TypeVar("Result")


class Flow(Generic[Item, Result]):
    """Events, and the result that they lead to."""

    def __init__(
        self, items: AsyncGenerator[Item, None], result: Callable[[], Result | None]
    ) -> None:
        self._items, self._result = items, result

    @property
    def result(self) -> Result:
        """The outcome, once the stream has been read to its end."""
        if (result := self._result()) is None:
            raise AgentLoopError("The stream has no result: it was not read to its end, or failed.")
        return result

    async def finish(self) -> Result:
        """Read what is left without looking at it, and return the result."""
        async with aclosing(self._items):
            async for _ in self._items:
                pass
        return self.result

    async def _leave(self) -> None:
        await self._items.aclose()


class Stream(Flow[Item, Result]):
    """Events to iterate over, inside `with`. Leaving early stops the work behind them."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        drive(self._leave())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        try:
            return drive(self._items.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None


class AsyncStream(Flow[Item, Result]):
    """Events to iterate over, inside `async with`. Leaving early stops the work behind them."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._leave()

    def __aiter__(self) -> AsyncGenerator[Item, None]:
        return self._items

    async def __anext__(self) -> Item:
        return await anext(self._items)
