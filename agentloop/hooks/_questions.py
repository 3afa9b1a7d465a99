"""What the loop asks of deciding hooks, and how their answers are combined.

A question's fields are its hook's arguments. Every runtime answers any question in the same way, so
a new deciding hook is a spec, a class here, and the place that asks. Guards fail closed.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

from agentloop.decisions import Allow, Ask, Deny, Verdict
from agentloop.errors import ConfigurationError, ProviderError, logger
from agentloop.provider import ModelRequest, ModelResponse
from agentloop.record import Record
from agentloop.transcript import Message, ToolCallPart, ToolResultPart

Answer = TypeVar("Answer")
Content = TypeVar("Content", bound=Record)

Asker = Callable[..., Awaitable[Any]]
"""Calls one implementation with these keywords, and waits for what it returns."""


class Question(ABC, Generic[Answer]):
    """A matter for the hooks named `hook`. Those of a `guard` also cover a run's sub-agents.

    Attributes:
        subject: The name of the field that the hooks judge.
    """

    hook: ClassVar[str]
    subject: ClassVar[str]
    guard: ClassVar[bool] = False

    @abstractmethod
    async def ask(self, implementations: Sequence[Asker]) -> Answer:
        """The combined answer. With no implementations it is the default."""

    async def _verdict(self, implementation: Asker, kinds: Any, **facts: object) -> Any:
        """One guard's answer, which is a denial if it fails or returns something else."""
        try:
            answer = await implementation(**facts)
            if not isinstance(answer, kinds | Deny | None):
                raise TypeError(f"{self.hook} cannot return {type(answer)}")
        except Exception:
            logger.exception("The hook %s failed.", self.hook)
            return Deny(f"the check of this {self.subject} failed.")
        return answer

    async def _filtered(
        self, implementations: Sequence[Asker], content: Content, mend: Callable[[Content], Content]
    ) -> Content | Deny:
        """Pass `content` through each guard. `mend` makes a changed copy sound, or raises."""
        kind = type(content)

        async def mended(implementation: Asker, /, **facts: object) -> Any:
            answer = await implementation(**facts)
            return mend(answer) if isinstance(answer, kind) else answer

        for implementation in implementations:
            facts = vars(self) | {self.subject: content}
            answer = await self._verdict(partial(mended, implementation), kind, **facts)
            if isinstance(answer, Deny):
                return answer
            content = answer or content
        return content


@dataclass
class PrepareRequest(Question[ModelRequest]):
    """What should be sent in place of this request?"""

    hook = "prepare_request"
    request: ModelRequest

    async def ask(self, implementations: Sequence[Asker]) -> ModelRequest:
        """Pass the request through each hook in turn."""
        if not implementations:
            return self.request
        # A hook that sets a header in place must not set it for the agent's other runs.
        names = "extra_body", "extra_headers"
        own = {name: deepcopy(getattr(self.request, name)) for name in names}
        request = self.request.model_copy(update=own)
        for implementation in implementations:
            changed = await implementation(request=request)
            if not isinstance(changed, ModelRequest | None):
                raise ConfigurationError(
                    f"prepare_request must return a ModelRequest or None: got {type(changed)}."
                )
            request = changed or request
        return request


@dataclass
class Recover(Question[bool]):
    """Should this failed call be prepared and made again?"""

    hook = "recover"
    request: ModelRequest
    error: ProviderError

    async def ask(self, implementations: Sequence[Asker]) -> bool:
        """Whether some hook says so."""
        for implementation in implementations:
            try:
                if await implementation(request=self.request, error=self.error) is True:
                    return True
            except Exception:
                logger.exception("The hook recover failed.")
        return False


@dataclass
class BeforeTool(Question[list[Verdict]]):
    """May this call run?"""

    hook, subject, guard = "before_tool", "call", True
    call: ToolCallPart

    async def ask(self, implementations: Sequence[Asker]) -> list[Verdict]:
        """What each guard that has a view says."""
        verdicts = []
        for implementation in implementations:
            copy = self.call.model_copy(deep=True)
            if verdict := await self._verdict(implementation, Allow | Ask, call=copy):
                verdicts.append(verdict)
            if copy != self.call:
                logger.warning(
                    "A before_tool hook changed call.arguments in place, which has no effect. "
                    "Return Allow(arguments=...) instead."
                )
        return verdicts


@dataclass
class BeforePrompt(Question[Message | Deny]):
    """What may be kept of this message from the user?"""

    hook, subject, guard = "before_prompt", "message", True
    message: Message

    async def ask(self, implementations: Sequence[Asker]) -> Message | Deny:
        """The message as the guards leave it, with its own id."""

        def mend(changed: Message) -> Message:
            is_copy = changed.id == self.message.id  # whatever a copy leaves out stays out
            metadata = changed.metadata if is_copy else self.message.metadata | changed.metadata
            return Message.from_prompt(changed, id=self.message.id, metadata=metadata)

        return await self._filtered(implementations, self.message, mend)


@dataclass
class AfterResponse(Question[ModelResponse | Deny]):
    """What may be kept of this reply?"""

    hook, subject, guard = "after_response", "response", True
    response: ModelResponse

    async def ask(self, implementations: Sequence[Asker]) -> ModelResponse | Deny:
        """The reply as the guards leave it. They change its content, and not what it used."""

        def mend(changed: ModelResponse) -> ModelResponse:
            fields = vars(self.response) | {"content": changed.content}
            return ModelResponse.model_validate(fields).without_stale_origin()

        return await self._filtered(implementations, self.response, mend)


@dataclass
class AfterTool(Question[ToolResultPart]):
    """What may be kept of this result, or be shown of this piece of progress?"""

    hook, subject, guard = "after_tool", "result", True
    call: ToolCallPart
    result: ToolResultPart
    is_progress: bool = False

    async def ask(self, implementations: Sequence[Asker]) -> ToolResultPart:
        """The result as the guards leave it. A denied one becomes an error that says so."""

        def mend(changed: ToolResultPart) -> ToolResultPart:
            names = {"call_id": self.call.id, "tool_name": self.call.tool_name}
            return ToolResultPart.model_validate(vars(changed) | names)

        answer = await self._filtered(implementations, self.result, mend)
        if isinstance(answer, Deny):
            reason = f"The tool ran, but its result was withheld: {answer.explanation}"
            return ToolResultPart.failure(self.call, reason)
        return answer


@dataclass
class CheckOutput(Question[Deny | None]):
    """Is this typed answer good enough?"""

    hook, subject = "check_output", "output"
    output: Any

    async def ask(self, implementations: Sequence[Asker]) -> Deny | None:
        """The first denial, if there is one."""
        for implementation in implementations:
            denial: Deny | None = await self._verdict(implementation, Deny, output=self.output)
            if denial:
                return denial
        return None


QUESTIONS: dict[str, type[Question[Any]]] = {kind.hook: kind for kind in Question.__subclasses__()}
"""Each kind of question, by the name of its hook."""
