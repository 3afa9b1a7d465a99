"""What a recording holds, and its form on disk: indented JSON, with a format version."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError, field_validator, model_validator

from agentloop import errors
from agentloop.provider import AttemptRecord, ModelRequest, ModelResponse, Usage
from agentloop.record import Json, Record
from agentloop.secret import Secret, credentials_in, scrub
from agentloop.transcript import Message, Part, TextPart

FORMAT_VERSION = 2

_ERRORS = {
    name: kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, errors.ProviderError)
}
_ENDING = b"\n  ]\n}\n"
_MIN_CREDENTIAL = 12  # a shorter value is more likely a word that replies use too


class RecordingError(errors.AgentLoopError):
    """A recording is missing, damaged or too new, or does not hold the request that was made."""


class Failure(Record):
    """A `ProviderError`. One of a plugin's own class is kept as the nearest class of ours."""

    type: str
    message: str
    retryable: bool
    outstanding: bool = False
    provider: str | None = None
    status_code: int | None = None
    retry_after: float | None = None
    request_id: str | None = None
    phase: str | None = None
    request_sent: bool | None = None
    patience_seconds: float = 0.0
    attempt_log: tuple[AttemptRecord, ...] = ()
    usage: Usage | None = None
    model: str | None = None

    @field_validator("type")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in _ERRORS:
            raise ValueError("not the name of a ProviderError class")
        return name

    @classmethod
    def of(cls, error: errors.ProviderError, secrets: Iterable[str]) -> Self:
        """The record of `error`."""
        kind = next(kind for kind in type(error).__mro__ if kind in _ERRORS.values())
        facts = {name: getattr(error, name) for name in cls.model_fields.keys() - _OWN_FIELDS}
        facts["model"] = error.model if error.usage else None  # it serves only to price the usage
        return cls(type=kind.__name__, message=scrub(str(error), secrets), **facts)

    def error(self) -> errors.ProviderError:
        """The error again."""
        error = _ERRORS[self.type](self.message)
        vars(error).update((name, value) for name, value in self if name not in _OWN_FIELDS)
        return error


_OWN_FIELDS = {"type", "message"}


class Retry(Record):
    """An attempt that failed and was followed by another. `shown` is the text that it streamed."""

    attempt: AttemptRecord
    error: Failure
    shown: str = ""


class BlockedReply(Record):
    """All that is kept of a reply that a guard denied."""

    reason: str
    provider: str
    model: str
    usage: Usage


class RecordedCall(Record):
    """One call. One that was interrupted has no response, error or block.

    Attributes:
        continues: The index of an earlier call. This request is that one, with more messages.
        request: Everything but the messages.
        shown: The text that was streamed before an error or an interruption.
    """

    continues: int | None = None
    request: Json = {}  # noqa: RUF012
    messages: list[Json]
    retries: tuple[Retry, ...] = ()
    shown: str = ""
    response: ModelResponse | None = None
    error: Failure | None = None
    blocked: BlockedReply | None = None


class Recording(Record):
    """The client that was recorded, and its calls in the order in which they ended."""

    version: Literal[1, 2]
    provider: str
    model: str
    hosted_tools: tuple[str, ...] = ()
    reports_cost: bool = False
    calls: tuple[RecordedCall, ...] = ()

    @model_validator(mode="after")
    def _continues_earlier_calls(self) -> Self:
        for index, call in enumerate(self.calls):
            if call.continues is not None and not 0 <= call.continues < index:
                raise ValueError(f"call {index} continues no earlier call")
        return self

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a file, or raise `RecordingError` with the reason why not."""
        try:
            saved = json.loads(path.read_bytes())
        except OSError as error:
            raise RecordingError(
                f"The recording {path} cannot be read: {error.strerror}."
            ) from None
        except (ValueError, RecursionError) as error:
            raise RecordingError(f"The recording {path} is not valid JSON: {error}") from None
        try:
            return cls.model_validate(saved)
        except ValidationError as error:
            problem = f"is damaged: {errors.describe(error)}"
        version = saved.get("version") if isinstance(saved, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            problem = f"has format version {version}, which needs a newer agentloop."
        raise RecordingError(f"The recording {path} {problem}")


def save(path: Path, header: Recording, calls: Iterable[str]) -> int:
    """Replace the file in one step, so that an interruption leaves a whole one. Give its size."""
    opening = as_text(brief(header)).removesuffix("\n}")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.part")
    listed = b",".join(map(_list_item, calls))
    size = draft.write_bytes(_encoded(f'{opening},\n  "calls": [') + listed + _ENDING)
    draft.replace(path)
    return size


def append(path: Path, size: int, call: str) -> int | None:
    """Add a call after the others, in one write, and give the file's new size.

    Gives None if the file must be saved afresh: it is not as we left it, or the write failed.
    """
    added = b"," + _list_item(call) + _ENDING
    with suppress(OSError), path.open("r+b", buffering=0) as opened:
        if opened.seek(-len(_ENDING), os.SEEK_END) == size - len(_ENDING):
            return opened.tell() if opened.write(added) == len(added) else None
    return None


def _list_item(call: str) -> bytes:
    return _encoded(f"\n{call}".replace("\n", "\n    "))


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def as_text(value: object) -> str:
    """JSON for people to read."""
    return json.dumps(value, indent=2, ensure_ascii=False)


def brief(record: BaseModel, *, without: Iterable[str] = ()) -> Json:
    """JSON without defaults, so that a field which a later release adds changes no recording."""
    return record.model_dump(mode="json", exclude_defaults=True, exclude=set(without))


def response_json(response: ModelResponse) -> Json:
    """A response, whole."""
    return brief(response) | {"content": list(map(_part_json, response.content))}


def message_json(message: Message, numbers: dict[str, str]) -> Json:
    """A request's message, without what may differ from run to run.

    Call ids are counted in `numbers`, media stand as digests, and the origin is left out. So is the
    text of an interrupted reply, since how much of it was read depends on timing.
    """
    content = [TextPart(text="[interrupted]")] if message.interrupted else message.content
    parts = list(map(_part_json, content))
    for fields in parts:
        if name := {"tool_call": "id", "tool_result": "call_id"}.get(fields["type"]):
            fields[name] = numbers.setdefault(fields[name], f"call-{len(numbers) + 1}")
        for media in (fields, *fields.get("media", ())):
            if "data" in media:
                media["data"] = f"sha256:{sha256(media['data'].encode()).hexdigest()}"
    return {"role": message.role, "content": parts}


def _part_json(part: Part) -> Json:
    return {"type": part.type, **brief(part)}


def credentials(request: ModelRequest) -> list[Secret]:
    """The values that are named like credentials, in the environment and in vendor fields."""
    named = [*credentials_in([os.environ, request.extra_headers, request.extra_body])]
    named += [secret for hosted in request.hosted_tools for secret in hosted.credentials()]
    return [secret for secret in named if len(secret) >= _MIN_CREDENTIAL]


def scrubbed(value: Any, secrets: list[Secret]) -> Any:
    """JSON with each secret replaced, wherever it stands."""
    if isinstance(value, dict):
        return {scrub(key, secrets): scrubbed(child, secrets) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [scrubbed(child, secrets) for child in value]
    return scrub(value, secrets) if isinstance(value, str) else value
