"""Where the descriptions in a schema come from: docstrings, and the text in `Annotated`."""

import inspect
import re
from collections.abc import Iterator
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import Doc

from agentloop.record import Json

# Where each docstring style lists the parameters, whose descriptions go in the schema.
_PARAMETER_SECTION = (
    r"(?m)^(?:Args|Arguments|Parameters|Params):\n(?:[ \t].*\n|\n)*"
    r"|^:(?:param|type) .*\n(?:[ \t].*\n)*"
    r"|^Parameters\n-+\n(?:.+\n)*"
)


def split_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description, and that of each parameter, in Google, NumPy or Sphinx style."""
    if "\n" not in text:
        return text, {}
    from docstring_parser import parse  # slow to import, and many tools have one line

    notes = {
        name.strip(): each.description
        for each in parse(text).params
        for name in each.arg_name.split(",")  # NumPy style describes `x, y` together
        if each.description
    }
    return re.sub(_PARAMETER_SECTION, "", f"{text}\n").strip() if notes else text, notes


class SchemaWriter(GenerateJsonSchema):
    """Writes the schemas of parameters and output types, as a model should read them."""

    def field_title_should_be_set(self, schema: object) -> bool:
        """Never: such a title only repeats the field's name, and costs tokens on each call."""
        return False

    def model_schema(self, schema: Any) -> Json:
        """With the text of each field's annotation."""
        model: type[BaseModel] = schema["cls"]
        hints = {
            field.alias or name: field.rebuild_annotation()
            for name, field in model.model_fields.items()
        }
        return _described(super().model_schema(schema), hints)

    def dataclass_schema(self, schema: Any) -> Json:
        """With the text of each field's annotation."""
        return _described(super().dataclass_schema(schema), _hints(schema["cls"]))

    def typed_dict_schema(self, schema: Any) -> Json:
        """With the text of each field's annotation."""
        return _described(super().typed_dict_schema(schema), _hints(schema.get("cls")))


def _hints(owner: type | None) -> Json:
    try:
        return get_type_hints(owner, include_extras=True) if owner else {}
    except (NameError, TypeError):  # pydantic also looks in the function that defined the class
        return {}


def _described(schema: Json, hints: Json) -> Json:
    for name, field in schema.get("properties", {}).items():
        if texts := list(_texts(hints.get(name))):
            known = [field["description"]] if "description" in field else []
            field["description"] = "\n".join(dict.fromkeys([*texts, *known]))
    return schema


def _texts(hint: Any, prefix: str = "") -> Iterator[str]:
    """The text in `Annotated[int, "text"]`, also where that stands in a union or a list."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        for note in arguments[1:]:
            text = note.documentation if isinstance(note, Doc) else note
            if isinstance(text, str) and text.strip():
                yield prefix + inspect.cleandoc(text)
        arguments = arguments[:1]
    elif isinstance(origin, type) and origin not in (Union, UnionType):
        prefix = "Each item: "
    for inner in arguments:
        yield from _texts(inner, prefix)
