"""Records a client's calls to a file, and replays them with no model, key or network."""

import json
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from difflib import unified_diff
from functools import reduce
from hashlib import sha256
from itertools import accumulate, chain, takewhile
from operator import eq
from os import PathLike
from pathlib import Path
from typing import NamedTuple, Self

from agentloop.client import Call, Client, Steps, Wrapper, deltas_of
from agentloop.errors import Blocked, ConfigurationError, ProviderError
from agentloop.events import AttemptStarted, RetryScheduled, TextDelta, UsageReported
from agentloop.provider import LLMClient, ModelRequest, ModelResponse
from agentloop.record import Json
from agentloop.secret import Secret
from agentloop.testing import _recording_file as file
from agentloop.testing._recording_file import Failure, Recording, RecordingError, Retry
from agentloop.transcript import Message

MAX_DIFF_LINES = 80
INTERRUPTION_WAIT_SECONDS = 5.0

_ask = Client.ask


@contextmanager
def real_calls(allowed: bool) -> Iterator[None]:
    """Allow or forbid calls of real models inside `with`, on every thread.

    A client is real unless its attribute `offline` is true, as on `FakeClient` and `Replay`.
    """
    before = Client.ask
    Client.ask = _ask if allowed else _ask_offline  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        Client.ask = before  # type: ignore[method-assign]


def _ask_offline(client: Client, request: ModelRequest, call: Call) -> Steps:
    for member in client.members():
        if not member.offline:
            raise ConfigurationError(
                f"Real model calls are forbidden here, and {member.name}:{member.model} would "
                "make one. Use a FakeClient or a recording, or allow it with real_calls(True)."
            )
    return _ask(client, request, call)


def _as_secrets(secrets: Iterable[str]) -> list[Secret]:
    return [Secret(secret) for secret in ([secrets] if isinstance(secrets, str) else secrets)]


@dataclass
class _ConversionCache:
    """A run's last request, and its messages in the stored form."""

    messages: tuple[Message, ...] = ()
    secrets: list[Secret] = field(default_factory=list)
    call_numbers: dict[str, str] = field(default_factory=dict)
    converted: list[Json] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=lambda: [b""])


def _digest(earlier: bytes, value: Json) -> bytes:
    return sha256(earlier + json.dumps(value, sort_keys=True).encode()).digest()


class _StoredRequest(NamedTuple):
    """A request in the form that is stored and compared.

    Attributes:
        digests: Of no message, of the first, of the first two, and so on. Requests are found by
            these, since comparing each with all the others would take quadratic time.
    """

    settings: Json
    messages: list[Json]
    digests: Sequence[bytes] = ()

    @classmethod
    def of(cls, request: ModelRequest, secrets: list[Secret], known: _ConversionCache) -> Self:
        """While a run's history only grows, each message is converted once."""
        if (known.messages, known.secrets) != (request.messages[: len(known.messages)], secrets):
            known.call_numbers, known.converted, known.digests = {}, [], [b""]
        fresh = request.messages[len(known.converted) :]
        added = [file.message_json(each, known.call_numbers) for each in fresh]
        added = file.scrubbed(added, secrets)
        known.converted = known.converted + added
        known.digests = [
            *known.digests[:-1],
            *accumulate(added, _digest, initial=known.digests[-1]),
        ]
        known.messages, known.secrets = request.messages, secrets
        settings = file.brief(request, without=("messages", "extra_headers"))
        return cls(file.scrubbed(settings, secrets), known.converted, known.digests)

    def shared_messages(self, other: Self) -> int:
        return sum(takewhile(bool, map(eq, self.messages, other.messages)))

    def lines(self) -> list[str]:
        # Broken at a text's own line ends, so that a long prompt shows just the line that changed.
        text = file.as_text({**self.settings, "messages": self.messages})
        return text.replace("\\n", "\\n\n").split("\n")


class Recorder(Wrapper):
    """Passes each call on to `client`, and writes it to `path`, in place of what was there.

    Args:
        client: Any client. If it retries, the failed attempts are recorded too.
        path: A JSON file, which is whole after every call.
        secrets: Text to keep out of the file, besides values that are named like credentials.
    """

    def __init__(
        self, client: LLMClient, path: str | PathLike[str], *, secrets: Iterable[str] = ()
    ) -> None:
        super().__init__(client)
        self.path, self._secrets = Path(path), _as_secrets(secrets)
        self._latest: dict[tuple[bytes, bytes], int] = {}
        self._size: int | None = None
        self._calls: list[str] = []
        self._lock = threading.Lock()

    async def exchange(self, request: ModelRequest, call: Call) -> Steps:
        """Make the call, and record it however it ends."""
        # Any header may be a credential, and an error may echo it.
        headers = [Secret(word) for text in request.extra_headers.values() for word in text.split()]
        secrets = self._secrets + file.credentials(request)
        asked = _StoredRequest.of(request, secrets, call.state(self, _ConversionCache))
        outcome: Json = {}
        shown: list[str] = []  # joined before scrubbing, since a secret can span deltas
        try:
            client = self.clients[0]
            async with aclosing(client.exchange(client.narrow(request), call)) as steps:
                async for step in steps:
                    if isinstance(step, TextDelta) and not call.review:
                        shown.append(step.text)
                    elif isinstance(step, RetryScheduled):
                        failure = Failure.of(step.error, headers)
                        retry = Retry(attempt=step.attempt, error=failure, shown="".join(shown))
                        outcome.setdefault("retries", []).append(file.brief(retry))
                        shown.clear()
                    elif isinstance(step, ModelResponse):
                        outcome |= await _stored_reply(step, call)
                        shown.clear()
                    yield step
        except ProviderError as error:
            outcome["error"] = file.brief(Failure.of(error, headers))
            raise
        finally:
            outcome |= {"shown": "".join(shown)} if shown else {}
            self._add(asked, file.scrubbed(outcome, secrets))

    def _add(self, asked: _StoredRequest, outcome: Json) -> None:
        entry: Json = {"request": asked.settings, "messages": asked.messages}
        settings = _digest(b"", asked.settings)
        with self._lock:
            for count in reversed(range(len(asked.digests))):
                if (index := self._latest.get((settings, asked.digests[count]))) is not None:
                    entry = {"continues": index, "messages": asked.messages[count:]}
                    break
            self._latest[settings, asked.digests[-1]] = len(self._calls)
            self._calls.append(file.as_text(entry | outcome))
            size, self._size = self._size, None  # after a failure, the file is written afresh
            if size and len(self._calls) > 1:
                self._size = file.append(self.path, size, self._calls[-1])
            if self._size is None:
                self.save()

    def save(self) -> None:
        """Write the file. This happens after each call, so only an empty recording needs it."""
        header = Recording(
            version=2,
            provider=self.name,
            model=self.model,
            hosted_tools=tuple(sorted(self.hosted_tools)),
            reports_cost=self.reports_cost,
        )
        self._size = file.save(self.path, header, self._calls)


async def _stored_reply(response: ModelResponse, call: Call) -> Json:
    """What the run's guards remove from a reply is never written."""
    try:
        kept = await call.review(response) if call.review else response
    except Blocked as blocked:
        facts = response.model_dump(include={"provider", "model", "usage"})
        return {"blocked": file.brief(file.BlockedReply(reason=blocked.reason, **facts))}
    return {"response": file.response_json(kept)}


class Replay(Client):
    """Answers each request with the first unused call of a recording that asked the same.

    Args:
        path: What a `Recorder` wrote.
        secrets: As given to the recorder, if they appear in requests.
    """

    offline = True
    searches_tools = True  # a recorder is given the deferred tools too

    def __init__(self, path: str | PathLike[str], *, secrets: Iterable[str] = ()) -> None:
        self.path, self._secrets = Path(path), _as_secrets(secrets)
        recording = Recording.load(self.path)
        self.name, self.model, self._calls = recording.provider, recording.model, recording.calls
        self.hosted_tools = frozenset(recording.hosted_tools)
        self.reports_cost = recording.reports_cost
        self._unused: defaultdict[bytes, deque[int]] = defaultdict(deque)
        ends: list[tuple[Json, bytes]] = []
        for index, call in enumerate(recording.calls):
            settings, digest = ({}, b"") if call.continues is None else ends[call.continues]
            settings, digest = settings | call.request, reduce(_digest, call.messages, digest)
            ends.append((settings, digest))
            self._unused[_digest(digest, settings)].append(index)
        self._first_miss: RecordingError | None = None
        self._lock = threading.Lock()

    @property
    def unused(self) -> int:
        """How many recorded calls have not been asked for."""
        return sum(map(len, self._unused.values()))

    async def exchange(self, request: ModelRequest, call: Call) -> Steps:
        """Give what was recorded, without its waits."""
        secrets = self._secrets + file.credentials(request)
        recorded = self._take(
            _StoredRequest.of(request, secrets, call.state(self, _ConversionCache))
        )
        for retry in recorded.retries:
            if retry.shown and call.stream:
                yield TextDelta(retry.shown)
            yield RetryScheduled(retry.attempt, retry.error.error())
            yield AttemptStarted()
        if recorded.response:
            for delta in deltas_of(recorded.response) if call.stream else ():
                yield delta
            yield recorded.response
            return
        if blocked := recorded.blocked:
            yield UsageReported(blocked.provider, blocked.model, blocked.usage)
            raise Blocked.of("reply", blocked.reason)
        if recorded.shown and call.stream:
            yield TextDelta(recorded.shown)
        if recorded.error:
            raise recorded.error.error()
        if call.conversation:  # the run's reader needs its turn to interrupt the call again
            await call.sleep_until(min(call.now() + INTERRUPTION_WAIT_SECONDS, call.deadline))
        raise RecordingError(f"This call was interrupted as {self.path} was being recorded.")

    def _take(self, asked: _StoredRequest) -> file.RecordedCall:
        with self._lock:
            if matching := self._unused.get(_digest(asked.digests[-1], asked.settings)):
                return self._calls[matching.popleft()]
            error, earlier = RecordingError(self._explain_miss(asked)), self._first_miss
            self._first_miss = earlier or error
        # A sub-agent's miss becomes a tool's error result, which makes its parent miss too.
        raise error from earlier

    def _explain_miss(self, asked: _StoredRequest) -> str:
        if not (unused := sorted(chain(*self._unused.values()))):
            return (
                f"All {len(self._calls)} calls of {self.path} are used, and another was made. "
                "If that is intended, record it again."
            )
        recorded = _whole_requests(self._calls)
        nearest = max((recorded[index] for index in unused), key=asked.shared_messages)
        diff = list(unified_diff(nearest.lines(), asked.lines(), "recorded", "asked", lineterm=""))
        if len(diff) > MAX_DIFF_LINES:
            diff[MAX_DIFF_LINES:] = [f"... and {len(diff) - MAX_DIFF_LINES} more lines"]
        heading = f"The request is not in {self.path}. If the change is intended, record it again."
        return "\n".join([heading, *diff])


def _whole_requests(calls: Sequence[file.RecordedCall]) -> list[_StoredRequest]:
    requests: list[_StoredRequest] = []
    for call in calls:
        start = _StoredRequest({}, []) if call.continues is None else requests[call.continues]
        requests.append(
            _StoredRequest(start.settings | call.request, start.messages + call.messages)
        )
    return requests
