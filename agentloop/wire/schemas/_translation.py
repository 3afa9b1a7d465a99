"""Puts a request's schemas in a target's form, and maps the values of its reply back."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json

from agentloop.provider import ModelRequest, ToolSchema
from agentloop.record import Json
from agentloop.transcript import Part
from agentloop.wire.schemas._form import Form, form_of
from agentloop.wire.schemas._nodes import admits_null, alternatives
from agentloop.wire.schemas._rules import SchemaRules


class Translation:
    """The forms of one offer of tools and one output schema. Requests that share them reuse it."""

    def __init__(self, request: ModelRequest, rules: SchemaRules) -> None:
        self.source = request.tools, request.output_schema, rules
        nulls = rules.strict is not None and not rules.strict.optional_properties
        tools: list[ToolSchema] = []
        self._restorers: dict[str, _Restorer] = {}
        self.tools_with_aliases: set[str] = set()
        for tool in request.tools:
            form = form_of(tool.parameters, rules)
            tools.append(tool.model_copy(update={"parameters": form.schema}))
            if form.original_names:
                self.tools_with_aliases.add(tool.name)
            if form.original_names or (nulls and tool.strict):
                self._restorers[tool.name] = _Restorer(form, nulls and tool.strict)
        self._answer: _Restorer | None = None
        if output := request.output_schema:
            form = form_of(output.json_schema, rules._replace(property_names=None))
            output = output.model_copy(update={"json_schema": form.schema})
            self._answer = _Restorer(form, nulls=True) if nulls else None
        self._changes = {"tools": tuple(tools), "output_schema": output}

    def apply(self, request: ModelRequest) -> ModelRequest:
        """The request with each schema in the target's form."""
        return request.model_copy(update=self._changes)

    def restore(self, content: Sequence[Part]) -> Sequence[Part]:
        """A reply's parts, with arguments and a typed answer as the original schemas mean them."""
        return list(map(self._restored, content)) if self._restorers or self._answer else content

    def _restored(self, part: Part) -> Part:
        if part.type == "tool_call" and (restorer := self._restorers.get(part.tool_name)):
            return part.model_copy(update={"arguments": restorer.restore(part.arguments)})
        if part.type == "text" and self._answer and "null" in part.text:
            with suppress(ValueError):  # what is no JSON was not written in strict mode
                given = from_json(part.text, allow_inf_nan=False)
                if (answer := self._answer.restore(given)) != given:
                    return part.model_copy(update={"text": to_json(answer).decode()})
        return part


class _Restorer:
    """Gives properties their names back and, with `nulls`, drops a null that stands for none."""

    def __init__(self, form: Form, nulls: bool) -> None:
        self._root, self._names, self._nulls = form.schema, form.original_names, nulls

    def restore(self, value: Any) -> Any:
        return self._value(value, [self._root])

    def _value(self, value: Any, schemas: list[Any]) -> Any:
        if not (schemas and isinstance(value, list | dict)):
            return value
        nodes = [node for schema in schemas for node in alternatives(schema, self._root)]
        nodes = list({id(node): node for node in nodes}.values())
        if isinstance(value, dict):
            return self._object(value, nodes)
        items = [node["items"] for node in nodes if "items" in node]
        items += [member for node in nodes for member in node.get("prefixItems", ())]
        return [self._value(item, items) for item in value]

    def _object(self, value: Json, nodes: list[Json]) -> Json:
        nodes = [node for node in nodes if _has_tags(value, node)]
        # In strict mode an object has exactly the properties of its member of a union.
        exact = [node for node in nodes if node.get("properties", {}).keys() == value.keys()]
        nodes = exact if exact and self._nulls else nodes
        restored = {}
        for name, item in value.items():
            owners = [node for node in nodes if name in node.get("properties", ())]
            schemas = [node["properties"][name] for node in owners]
            if not owners:
                others = [node.get("additionalProperties") for node in nodes]
                others += [s for node in nodes for s in node.get("patternProperties", {}).values()]
                restored[name] = self._value(item, others)
            elif not (item is None and self._nulls and self._is_absent(name, owners)):
                restored[self._names.get(name, name)] = self._value(item, schemas)
        return restored

    def _is_absent(self, name: str, owners: list[Json]) -> bool:
        if any(admits_null(node["properties"][name], self._root) for node in owners):
            return False
        return any(name not in node.get("required", ()) for node in owners)


def _has_tags(value: Json, node: Json) -> bool:
    """Whether the value has the constants by which the members of a union are told apart."""
    return all(
        value.get(name) in (None, schema["const"])
        for name, schema in node.get("properties", {}).items()
        if "const" in schema
    )
