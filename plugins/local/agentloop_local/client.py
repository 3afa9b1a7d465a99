"""The client: one call of a model in this process, in every mode."""

import random
import time
import warnings
from contextlib import aclosing
from functools import partial
from itertools import islice

from agentloop import Settings
from agentloop.client import Call, Client, Steps, deltas_of
from agentloop.discovery import provider
from agentloop.errors import (
    ConfigurationError,
    ContextLengthExceeded,
    OptionIgnored,
    ProviderTimeout,
)
from agentloop.events import ToolCallDelta
from agentloop.provider import ModelRequest, ModelResponse, StopReason, Usage
from agentloop.transcript import TextPart
from agentloop.waiting import Overdue
from agentloop.wire import Json
from agentloop_local.engine import Engine, Form, Progress, Task
from agentloop_local.facts import Facts, read_facts
from agentloop_local.files import model_file, model_name
from agentloop_local.prompt import Template
from agentloop_local.reply import END_THINK, PYTHON_TAG, THINK, Reply

_SAMPLING = (
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "rng_seed",
    "top_k",
    "top_p",
)


@provider(
    "A model inside this process, with no key",
    features=("streaming", "typed output"),
    optional=("LOCAL_MODEL", "LOCAL_CACHE_DIR", "HF_TOKEN", "HF_ENDPOINT"),
)
def local(settings: Settings) -> "LocalClient":
    """Fetch and load the model now, so that no run's deadline has to cover that."""
    path = model_file(settings)
    facts = read_facts(path)
    return LocalClient(model_name(settings), facts, Engine(path), settings.timeout_seconds)


class LocalClient(Client):
    """A model on an engine. Threads and tasks may share it, and take turns."""

    name = "local"

    def __init__(self, model: str, facts: Facts, engine: Engine, timeout_seconds: float) -> None:
        self.model, self._engine, self._timeout_seconds = model, engine, timeout_seconds
        self._template, self._context_length = Template(facts), facts.context_length
        self._ignored: set[str] = set()
        syntax = self._template.syntax
        markup = {syntax.opener, syntax.closer, THINK, END_THINK, PYTHON_TAG}
        self._end_tokens = frozenset(facts.special[t] for t in facts.control - markup | {facts.eos})

    def check(self, request: ModelRequest) -> None:
        """Refuse what would change the meaning, and warn once of what would only tune."""
        super().check(request)
        for name, value in request.extra_body.items():
            if name not in _SAMPLING or not isinstance(value, int | float | None):
                raise ConfigurationError(
                    f"The provider local cannot take this {name} in extra_body. It takes numbers "
                    f"for {', '.join(_SAMPLING)}."
                )
        lacking = {
            "reasoning_effort": request.reasoning_effort and not self._template.can_think,
            "cache=False": request.cache is False,
            "extra_headers": request.extra_headers,
        }
        for option in {name for name, given in lacking.items() if given} - self._ignored:
            self._ignored.add(option)
            message = f"{option} is left out, because {self.model} does not support it."
            warnings.warn(message, OptionIgnored, stacklevel=2)

    def close(self) -> None:
        """Free the model's memory. A later call loads it again."""
        self._engine.close()

    async def exchange(self, request: ModelRequest, call: Call) -> Steps:
        """Generate a reply. Generation stops as soon as nobody waits for it."""
        self.check(request)
        progress, heard = Progress(), time.monotonic()

        def until() -> float:
            return min(call.deadline, heard + self._timeout_seconds)

        try:
            task, reply = await call.waiter.run(partial(self._plan, request), until())
            async with aclosing(call.waiter.iterate(self._engine.generate(task), until)) as flow:
                async for news in flow:
                    if news is not None:
                        progress = news
                        for delta in reply.feed(news.text):
                            if call.stream:
                                yield delta
                        heard = time.monotonic()
                    if reply.stopped or (reply.calling and request.tool_choice == "none"):
                        progress = progress._replace(ended=True)
                        break
        except Overdue:
            message = f"{self.model} did not answer in time."
            raise ProviderTimeout(message, provider=self.name, request_sent=True) from None
        for delta in reply.finish(cut=not progress.ended):
            if call.stream:
                yield delta
        response = self._concluded(request, task, reply, progress)
        for step in deltas_of(response) if call.stream else ():
            if isinstance(step, ToolCallDelta):  # markup is parsed only once it is whole
                yield step
        yield response

    def _plan(self, request: ModelRequest) -> tuple[Task, Reply]:
        template, forms = self._template, self._forms(request)
        think = None if request.reasoning_effort is None else request.reasoning_effort != "none"
        # A reply that is held to a form has no room for thinking.
        prompt = template.render(request, think=False if forms else think)
        tokens = list(islice(template.tokens(prompt, self._engine.encode), self._context_length))
        if not (room := self._context_length - len(tokens)):
            raise self._overflow("The conversation does not fit")
        allowance = min(room, request.max_tokens or room)
        task = Task(tokens, allowance, self._end_tokens, _sampling(request), forms)
        thinking = not forms and prompt.rstrip().endswith(THINK)
        syntax = template.syntax if request.tools else None
        return task, Reply(syntax, request.stop_sequences, thinking=thinking)

    def _forms(self, request: ModelRequest) -> tuple[Form, ...]:
        syntax, names = self._template.syntax, [tool.name for tool in request.tools]
        calls: tuple[Form, ...] = ()
        if names and request.tool_choice != "none":
            calls = (Form(syntax.schema(names), syntax.opener, syntax.closer),)
        if calls and request.tool_choice == "required":
            return calls
        return (Form(request.output_schema.json_schema), *calls) if request.output_schema else ()

    def _concluded(
        self, request: ModelRequest, task: Task, reply: Reply, progress: Progress
    ) -> ModelResponse:
        max_calls = 1 if request.parallel_tool_calls is False else None
        content = reply.parts(0 if request.tool_choice == "none" else max_calls)
        stop = StopReason.END_TURN if progress.ended else StopReason.MAX_TOKENS
        stop = StopReason.STOP_SEQUENCE if reply.stopped else stop
        if stop is not StopReason.MAX_TOKENS:
            content = content or [TextPart(text="")]
        elif len(task.prompt) + progress.tokens >= self._context_length:
            # The loop would ask again with a larger allowance, which cannot help.
            if reply.calling or not any(part.type == "text" for part in content):
                raise self._overflow("The reply does not fit after the conversation")
        return ModelResponse(
            content=tuple(content),
            stop_reason=stop,
            usage=Usage(input_tokens=len(task.prompt), output_tokens=progress.tokens),
            model=self.model,
            provider=self.name,
        )

    def _overflow(self, what: str) -> ContextLengthExceeded:
        message = f"{what} in the {self._context_length} tokens that {self.model} can hold."
        return ContextLengthExceeded(message, provider=self.name)


def _sampling(request: ModelRequest) -> Json:
    """Without a temperature, the likeliest token is always taken."""
    options: Json = {}
    if request.temperature:
        seed = random.getrandbits(31)  # OpenVINO would use the same one every time
        options = {"do_sample": True, "temperature": request.temperature, "rng_seed": seed}
    return options | {name: v for name, v in request.extra_body.items() if v is not None}
