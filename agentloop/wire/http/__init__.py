"""HTTP for the wire kit, on httpx's types and transport interface. It is imported on first use.

Every transport here is an `httpx.AsyncBaseTransport` that waits only through the `Patience` in
its request's extensions, so the same code serves blocking and async calls.
"""

from agentloop.wire.http.borrowed import BorrowedTransport

__all__ = ["BorrowedTransport"]
