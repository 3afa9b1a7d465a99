"""Errors as data, so that they arrive in another process with their class and fields."""

import logging
from typing import Self

from agentloop import errors
from agentloop.errors import AgentLoopError, ProviderError, ProviderUnavailable
from agentloop.provider import AttemptRecord, Usage
from agentloop.record import Json, Record, Text
from agentloop.summary import ConversationStatus

logger = logging.getLogger("agentloop.temporal")


class WorkerLost(ProviderUnavailable):
    """A worker stopped during a model call. Its request may have been sent, and charged for."""


_CLASSES: dict[str, type[AgentLoopError]] = {
    kind.__name__: kind
    for kind in (*vars(errors).values(), WorkerLost)
    if isinstance(kind, type) and issubclass(kind, AgentLoopError)
}
_PROVIDER_FIELDS = (
    "provider",
    "model",
    "status_code",
    "retry_after",
    "request_id",
    "phase",
    "request_sent",
    "retryable",
)
_FIELDS = {ProviderError: _PROVIDER_FIELDS, errors.Blocked: ("reason",)}


class Fault(Record):
    """An error. One whose class is not ours comes back as its nearest `base`, under its `name`."""

    name: str
    base: str
    message: Text
    fields: Json
    attempt_log: tuple[AttemptRecord, ...]
    status: ConversationStatus | None
    usage: Usage | None = None

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Describe an error. The text of a stranger's may hold secrets, so it is left behind."""
        name = type(error).__name__
        ours = [kind.__name__ for kind in type(error).__mro__ if kind in _CLASSES.values()]
        fields = [each for kind in _FIELDS if isinstance(error, kind) for each in _FIELDS[kind]]
        return cls(
            name=name,
            base=ours[0] if ours else AgentLoopError.__name__,
            message=str(error) if ours else f"A worker raised {name}. Its log has the traceback.",
            fields={field: getattr(error, field) for field in fields},
            attempt_log=error.attempt_log if isinstance(error, ProviderError) else (),
            status=error.status if isinstance(error, errors.LoopBudgetExceeded) else None,
            usage=error.usage if isinstance(error, ProviderError) else None,
        )

    def error(self) -> AgentLoopError:
        """Make the error again."""
        kind = _CLASSES.get(self.base, AgentLoopError)
        if kind.__name__ != self.name:
            kind = type(self.name, (kind,), {})
        error = kind(self.message)
        vars(error).update(self.fields)
        if isinstance(error, ProviderError):
            error.attempt_log, error.usage = self.attempt_log, self.usage
        if isinstance(error, errors.LoopBudgetExceeded):
            error.status = self.status
        return error


def fault_of(error: BaseException) -> Fault:
    """Describe an error on a worker, whose log keeps what the description leaves behind."""
    if not isinstance(error, AgentLoopError):
        logger.error("A run ended with %s.", type(error).__name__, exc_info=error)
    return Fault.of(error)
