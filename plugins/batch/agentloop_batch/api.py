"""What the batch APIs have in common. Every method blocks, and is called on a batch's thread."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl, urlsplit

from pydantic_core import from_json

from agentloop.errors import ConfigurationError, ProviderError, ProviderUnavailable
from agentloop.secret import chain_of, credentials_in, scrub
from agentloop.wire import Json, WireClient
from agentloop.wire.http.sdk import is_sdk_client

# The SDK sets these itself, and an upload is no JSON.
_SDK_HEADERS = ("content-type", "accept-encoding", "user-agent")
# Of httpx and httpx2 alike.
_NEVER_CONNECTED = ("ConnectError", "ConnectTimeout", "ProxyError")

CANCELLED = "The batch was cancelled before this call was made."

T = TypeVar("T")
Headers = tuple[tuple[str, str], ...]
Outcome = Json | ProviderError
"""What came of one item: the JSON of its reply, or its failure."""


class BatchStatus(NamedTuple):
    """A batch, as the provider last described it.

    Attributes:
        size: How many items it has.
        finished: How many of them are done. Anthropic counts none until the batch has ended.
        created_at: In seconds since the epoch.
        label: What its items' ids begin with, if the provider shows that before the end.
    """

    id: str
    ended: bool
    size: int
    finished: int
    created_at: float
    label: str | None = None


def item_id(label: str, number: int) -> str:
    """The id of a batch's item. They count from 0."""
    return f"{label}-{number}"


def batch_headers(headers: Mapping[str, str]) -> Headers:
    """Those of a request's headers that its batch must be sent with."""
    return tuple(sorted(pair for pair in headers.items() if pair[0] not in _SDK_HEADERS))


def json_lines(content: bytes) -> Iterator[Json]:
    """The objects in a file of results. A damaged line costs only its own item."""
    for line in content.split(b"\n"):
        with suppress(ValueError):
            if isinstance(parsed := from_json(line), dict) and "custom_id" in parsed:
                yield parsed


class BatchApi(ABC):
    """One provider's batches, through its SDK. Use it in `with`.

    The SDK never retries, since a repeated submission would be paid for twice. We call its `get`
    and `post`, because its other methods follow a redirect, and would take a key header along.

    Attributes:
        max_items: The most items that a batch may have.
        max_bytes: The most bytes.
    """

    max_items: int
    max_bytes: int

    def __init__(self, client: WireClient, headers: Headers) -> None:
        self._client, self._headers = client, dict(headers)
        given: Any = client.settings.http_client
        self._owns_connections = given is None
        sdk = given if is_sdk_client(given) else self._new_sdk(given)
        self._sdk = sdk.with_options(max_retries=0, timeout=client.settings.timeout_seconds)

    @classmethod
    def check(cls, client: WireClient) -> None:
        """Raise `ConfigurationError` if batches cannot be sent for this client."""
        given = client.settings.http_client
        if any(kind.__name__.startswith("Async") for kind in type(given).__mro__):
            raise ConfigurationError(
                f"Batched cannot send through a {type(given).__name__}. It works on threads of "
                "its own, so give it the sync client, which serves async runs too."
            )

    def __enter__(self) -> "BatchApi":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._owns_connections:
            self._sdk.close()

    @abstractmethod
    def _new_sdk(self, http_client: Any) -> Any:
        """An SDK client for the endpoint, on the user's HTTP client if there is one."""

    @abstractmethod
    def submit(self, label: str, bodies: Sequence[bytes]) -> BatchStatus:
        """Create a batch of these requests, whose items have the ids of `item_id`."""

    @abstractmethod
    def status(self, batch_id: str) -> BatchStatus:
        """Look a batch up."""

    @abstractmethod
    def cancel(self, batch_id: str) -> None:
        """Ask for a batch to end early. The items that are done or under way are still billed."""

    @abstractmethod
    def newest_first(self) -> Iterator[BatchStatus]:
        """The account's batches."""

    @abstractmethod
    def results(self, batch: BatchStatus) -> dict[str, Outcome]:
        """By item id, what came of a batch that has ended."""

    def _address(self, path: str) -> Json:
        """The SDK's arguments for the endpoint, whose URL ends in this path."""
        url = urlsplit(self._client.endpoint.url)
        root = url._replace(path=url.path.removesuffix(path), query="")
        return {"base_url": root.geturl(), "default_query": dict(parse_qsl(url.query))}

    def _options(self, headers: Mapping[str, str], query: Json) -> Json:
        return {"headers": {**self._headers, **headers}, "params": query, "follow_redirects": False}

    def _get(self, path: str, cast_to: type[T], **query: object) -> T:
        found: T = self._sdk.get(path, cast_to=cast_to, options=self._options({}, query))
        return found

    def _post(self, path: str, cast_to: type[T], content_type: str, **payload: object) -> T:
        options = self._options({"Content-Type": content_type}, {})
        made: T = self._sdk.post(path, cast_to=cast_to, options=options, **payload)
        return made

    def _listed(self, path: str, cursor_name: str) -> Iterator[Json]:
        """The objects on all the pages of a list."""
        cursor: Json = {}
        while True:
            page: Any = self._get(path, object, limit=100, **cursor)
            yield from page["data"]
            if not (page.get("has_more") and page["data"]):
                return
            cursor = {cursor_name: page["data"][-1]["id"]}

    @property
    def _key(self) -> str:
        """The SDK insists on one, and would otherwise take it from the process's environment."""
        return self._headers.get("authorization", "none").removeprefix("Bearer ")

    def _failure(self, body: Any, status: int | None = None) -> ProviderError:
        error = self._client.codec.error(body, status)
        secrets = [*credentials_in(vars(self._sdk)), *credentials_in(self._headers)]
        error.args = (scrub(str(error), secrets),)
        error.status_code, error.phase = status, "status" if status else "body"
        error.request_sent = True
        return error

    @contextmanager
    def _provider_errors(self) -> Iterator[None]:
        """Turn whatever the SDK raises into a `ProviderError`."""
        try:
            yield
        except Exception as error:
            raise self._provider_error_of(error) from None

    def _provider_error_of(self, error: Any) -> ProviderError:
        status = getattr(error, "status_code", None) or 200
        if 300 <= status < 400:
            message = "The batch API redirected. Use its final address as the base URL."
            return ProviderError(message, status_code=status, phase="redirect", request_sent=True)
        if status >= 400:
            body = error.response.text
            with suppress(ValueError):
                body = json.loads(body)
            failure = self._failure(body, status)
            with suppress(KeyError, ValueError):
                failure.retry_after = max(0.0, float(error.response.headers["retry-after"]))
            return failure
        kinds = [type(cause).__name__ for cause in chain_of(error)]
        connected = not any(kind in _NEVER_CONNECTED for kind in kinds)
        return ProviderUnavailable(
            f"The batch API gave no usable answer ({', '.join(dict.fromkeys(kinds))}).",
            phase="read" if connected else "connect",
            request_sent=connected,
        )
