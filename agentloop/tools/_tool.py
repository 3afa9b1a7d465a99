"""Functions as tools: their options, and the check of a call."""

import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, update_wrapper
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

from agentloop.errors import ConfigurationError, ToolError
from agentloop.provider import HostedTool, ToolSchema
from agentloop.record import Json
from agentloop.tools import _signatures as signatures
from agentloop.transcript import ToolCallPart

P = ParamSpec("P")
R = TypeVar("R")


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

    def __post_init__(self) -> None:
        if not callable(self.function) or isinstance(self.function, type):
            raise ConfigurationError(f"A tool must be a function, not {self.function!r:.80}.")
        source = signatures.layers(self.function)[-1]
        self.name = self.name or str(getattr(source, "__name__", type(source).__name__))
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise ConfigurationError(
                f"{self.name!r} cannot name a tool: use tool(name=...) with 1 to 64 ASCII "
                "letters, digits, _ or -."
            )
        if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
            raise ConfigurationError(f"The tool {self.name} yields: make it return its result.")
        if self.timeout_seconds is not None and not self.timeout_seconds > 0:
            raise ConfigurationError(f"The tool {self.name} needs a timeout_seconds above 0.")
        if not isinstance(self.needs_approval, bool):
            raise ConfigurationError(
                f"needs_approval of {self.name} must be True or False. To ask about some calls "
                "only, return Ask() from a before_tool hook."
            )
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
        summary, notes = signatures.read_docstring(self.function)
        if self.parameters is None:
            schema, check = signatures.from_signature(self.name, self.function, notes)
        else:
            schema, check = signatures.from_schema(self.name, self.parameters)
        text = summary if self.description is None else self.description
        offer = ToolSchema(name=self.name, description=text, parameters=schema, strict=self.strict)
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

    @cached_property
    def is_async(self) -> bool:
        """Whether the function runs on an event loop, and not on a thread."""
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    def check(self, call: ToolCallPart) -> Json:
        """The keywords to call the function with. Raises if the model's arguments do not fit."""
        if call.unparsed is not None:
            raise ToolError("Invalid arguments: they must be one valid JSON object.")
        if forged := self._withheld.intersection(call.arguments):
            raise ToolError(f"Invalid arguments: {min(forged)}: there is no such parameter.")
        return self._declaration[1](call.arguments)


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
