"""Functions as tools: their options, and the check of a call."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, update_wrapper
from numbers import Real
from types import NoneType, UnionType
from typing import (
    Any,
    Generic,
    NamedTuple,
    ParamSpec,
    TypedDict,
    TypeVar,
    Union,
    Unpack,
    get_args,
    get_origin,
    overload,
)

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from agentloop.errors import ConfigurationError, ToolError
from agentloop.provider import HostedTool, ToolSchema
from agentloop.record import Json
from agentloop.tools import _signatures as signatures
from agentloop.tools._descriptions import split_docstring
from agentloop.transcript import ToolCallPart, ToolResultPart

P = ParamSpec("P")
R = TypeVar("R")


_UNIONS = (Union, UnionType)
_PLAIN_DATA: dict[object, type] = {
    **{kind: kind for kind in (str, bool, int, list, tuple, set, frozenset, Sequence, Mapping)},
    float: Real,
    dict: Mapping,
}


class CheckedCall(NamedTuple):
    """A call whose arguments are valid.

    Attributes:
        call: With the arguments that were given, as the tool will get them, in their JSON form.
        complete: The same with the defaults, which is what guards judge.
        keywords: What the function is called with.
    """

    call: ToolCallPart
    complete: ToolCallPart
    keywords: Json


class ToolOptions(TypedDict, total=False):
    """The keywords of `tool`, which `Tool` describes."""

    parameters: Json | None
    name: str
    description: str | None
    timeout_seconds: float | None
    parallel_safe: bool
    needs_approval: bool
    idempotent: bool
    strict: bool
    enabled: Callable[[Any], bool] | None
    external: bool
    ends_run: bool
    read_only: bool
    defer: bool


@dataclass(eq=False)
class Tool(Generic[P, R]):
    """A function with its options. It stays callable, as a method too.

    Attributes:
        parameters: A JSON Schema to offer and check, in place of the signature.
        name: By default the function's.
        description: By default the docstring.
        timeout_seconds: After this long the run goes on without the call.
        parallel_safe: If false, the call runs with no other call of its batch beside it.
        needs_approval: Pause the run until someone allows the call.
        idempotent: A call that was interrupted may run again on resume.
        strict: Ask the provider to constrain the arguments to the schema.
        enabled: A function of `deps`. While it gives false, the tool is neither offered nor run.
        external: Never runs here. The run pauses until it is given the call's `Result`.
        ends_run: When a call succeeds, the run is completed, and its output is the value.
        read_only: It has no side effect. So it is idempotent, and a call may start while the
            reply is still arriving.
        defer: The model is told of it only once it has searched for it.
        delegates: For `Agent.as_tool`: a call only runs a sub-agent, and so can be resumed.
        sub_agent: For `Agent.as_tool`: that agent.
        hands_to: For `Agent.as_handoff`: the agent that a call gives the conversation to.
    """

    function: Callable[P, R]
    parameters: Json | None = None
    name: str = ""
    description: str | None = None
    timeout_seconds: float | None = None
    parallel_safe: bool = True
    needs_approval: bool = False
    idempotent: bool = False
    strict: bool = False
    enabled: Callable[[Any], bool] | None = None
    external: bool = False
    ends_run: bool = False
    read_only: bool = False
    defer: bool = False
    delegates: bool = False
    sub_agent: Any = None
    hands_to: Any = None

    def __post_init__(self) -> None:
        if not callable(self.function) or isinstance(self.function, type):
            problem = f"A tool must be a function, not {self.function!r:.80}."
            if hasattr(self.function, "as_handoff"):
                problem += " For an agent, pass its as_tool(...) or its as_handoff(...)."
            raise ConfigurationError(problem)
        source = signatures.layers(self.function)[-1]
        self.name = self.name or str(getattr(source, "__name__", type(source).__name__))
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise ConfigurationError(
                f"{self.name!r} cannot name a tool: use tool(name=...) with 1 to 64 ASCII "
                "letters, digits, _ or -. An agent's as_tool and as_handoff take name= too."
            )
        if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
            raise ConfigurationError(f"The tool {self.name} yields: make it return its result.")
        seconds = self.timeout_seconds
        if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
            raise ConfigurationError(f"The tool {self.name} needs a timeout_seconds above 0.")
        if not isinstance(self.needs_approval, bool):
            raise ConfigurationError(
                f"needs_approval of {self.name} must be True or False. To ask about some calls "
                "only, return Ask() from a before_tool hook."
            )
        is_plain = callable(self.enabled) and not inspect.iscoroutinefunction(self.enabled)
        if self.enabled is not None and not is_plain:
            raise ConfigurationError(f"enabled of {self.name} must be a plain function of deps.")
        if getattr(source, "__annotations__", {}).get("return") in (HostedTool, "HostedTool"):
            raise ConfigurationError(f"{self.name} makes a hosted tool: pass {self.name}().")
        update_wrapper(self, self.function, updated=())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the function."""
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool[..., R]":
        """Bind a method to its object."""
        if instance is None or not inspect.isfunction(self.function):
            return self
        return replace(self, function=self.function.__get__(instance, owner))

    @cached_property
    def _declaration(self) -> tuple[ToolSchema, Callable[[Json], Json]]:
        source = signatures.layers(self.function)[-1]
        summary, notes = split_docstring(inspect.getdoc(source) or "")
        if self.parameters is None:
            schema, check = signatures.from_signature(self.name, self.function, notes)
        else:
            schema, check = signatures.from_schema(self.name, self.parameters)
        text = summary if self.description is None else self.description
        offer = ToolSchema(
            name=self.name,
            description=text,
            parameters=schema,
            strict=self.strict,
            deferred=self.defer,
        )
        return offer, check

    @property
    def schema(self) -> ToolSchema:
        """What the model is told."""
        return self._declaration[0]

    @cached_property
    def deps_parameter(self) -> inspect.Parameter | None:
        """The parameter that receives the run's `deps`, if there is one."""
        return inspect.signature(self.function).parameters.get("deps")

    @cached_property
    def _withheld(self) -> set[str]:
        return signatures.withheld(self.function) - (set() if self.deps_parameter else {"deps"})

    @property
    def needs_deps(self) -> bool:
        """Whether the function cannot be called without `deps`."""
        return bool(self.deps_parameter and self.deps_parameter.default is inspect.Parameter.empty)

    @property
    def resumable(self) -> bool:
        """Whether a call that was interrupted may be started again."""
        return self.idempotent or self.read_only or self.delegates

    @property
    def handoff(self) -> str | None:
        """The name of the agent that a call gives the conversation to."""
        return self.hands_to.name if self.hands_to else None

    @cached_property
    def is_async(self) -> bool:
        """Whether the function runs on an event loop, and not on a thread."""
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    def check(self, call: ToolCallPart) -> CheckedCall:
        """Validate and convert a call's arguments. Raises `ToolError` if they do not fit."""
        if call.unparsed is not None:
            raise ToolError("Invalid arguments: they must be one valid JSON object.")
        if forged := self._withheld.intersection(call.arguments):
            raise ToolError(f"Invalid arguments: {min(forged)}: there is no such parameter.")
        keywords = self._declaration[1](call.arguments)
        complete = {name: _as_json(value) for name, value in keywords.items()}
        given = {name: complete.get(name, value) for name, value in call.arguments.items()}
        return CheckedCall(call.with_arguments(given), call.with_arguments(complete), keywords)

    def output_of(self, result: ToolResultPart) -> Any:
        """The value that a result stands for, as far as the return annotation can tell."""
        annotation = _type_or_any(self.function, inspect.signature(self.function).return_annotation)
        if annotation is str:
            return result.content
        for read in (TypeAdapter.validate_json, TypeAdapter.validate_python):
            with suppress(ValidationError, PydanticUserError):
                return read(TypeAdapter(annotation), result.content)
        return result.content

    def check_deps(self, deps: object) -> None:
        """Raise `ConfigurationError` if the function's `deps` parameter cannot take this."""
        if deps is None:
            if self.needs_deps:
                raise ConfigurationError(
                    f"The tool {self.name} takes deps: pass deps= to the agent or the run."
                )
        elif self._deps_types and not isinstance(deps, self._deps_types):
            raise ConfigurationError(
                f"The parameter deps of the tool {self.name} would get the run's deps, which is a "
                f"{type(deps).__name__} and not what its annotation says. If the model should "
                "fill it in, give it another name."
            )

    @cached_property
    def _deps_types(self) -> tuple[type, ...]:
        """What `deps` must be, if its annotation is plain data. A class may have stand-ins."""
        if not self.deps_parameter:
            return ()
        annotation = _type_or_any(self.function, self.deps_parameter.annotation)
        members = get_args(annotation) if get_origin(annotation) in _UNIONS else (annotation,)
        kinds = [get_origin(member) or member for member in members if member is not NoneType]
        plain = [_PLAIN_DATA[kind] for kind in kinds if kind in _PLAIN_DATA]
        return tuple(plain) if len(plain) == len(kinds) else ()


def _as_json(value: Any) -> Any:
    try:
        return to_jsonable_python(value, by_alias=True, fallback=str)
    except ValueError:  # a default can be anything, such as bytes that are no text
        return repr(value)


def _type_or_any(function: Callable[..., Any], annotation: Any) -> Any:
    """The types of `deps` and of the result may be imported only for type checkers."""
    try:
        return signatures.resolve(function, annotation)
    except (NameError, AttributeError, TypeError, SyntaxError):
        return Any


AnyTool = Tool[..., Any]


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Give a function the options that `Tool` lists. Plain functions are tools without this."""
    if function is None:
        return lambda function: tool(function, **options)
    # A partial or a decorator around a tool keeps its options: above all, `needs_approval`.
    for layer in signatures.layers(function):
        if isinstance(layer, Tool):
            outer = layer.function if layer is function else function
            return replace(layer, function=outer, **options)
    return Tool(function, **options)


def by_name(functions: Iterable[Callable[..., Any]]) -> dict[str, AnyTool]:
    """Make tools of functions, and refuse two with one name."""
    tools: dict[str, AnyTool] = {}
    for function in functions:
        made = function if isinstance(function, Tool) else tool(function)
        if made.name in tools:
            raise ConfigurationError(f"Two tools are named {made.name}: use tool(name=...).")
        tools[made.name] = made
    return tools
