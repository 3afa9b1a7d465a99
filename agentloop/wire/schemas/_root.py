"""Makes the root of a schema a plain object, which is all that the APIs take there."""

from agentloop.record import Json
from agentloop.wire.schemas._nodes import any_of, describe, resolve, types_of

_CONDITIONS = ("not", "enum", "const", "if", "then", "else")


def with_plain_root(schema: Json) -> Json:
    """An object that takes all that `schema` does. Its description says what else must hold."""
    root = _flattened(schema, schema, ("#",))
    root.pop("discriminator", None)
    describe(root, {name: root.pop(name) for name in _CONDITIONS if name in root})
    return {**root, "type": "object", "properties": root.get("properties", {})}


def _flattened(schema: Json, root: Json, within: tuple[str, ...]) -> Json:
    node = dict(schema)
    if (reference := node.pop("$ref", "#")) not in within:
        _add(node, _flattened(resolve(reference, root), root, (*within, reference)))
    for member in node.pop("allOf", ()):
        _add(node, _flattened(member, root, within))
    for keyword in ("anyOf", "oneOf"):
        members = [_flattened(member, root, within) for member in node.pop(keyword, ())]
        if objects := [each for each in members if "object" in (types_of(each) or ["object"])]:
            _add(node, _either(objects, node.get("properties", {})))
            if len(objects) > 1:
                describe(node, {keyword: [_outline(each) for each in objects]})
    return node


def _add(node: Json, other: Json) -> None:
    """Merge in a schema that must hold as well."""
    properties = dict(node.get("properties", {}))
    for name, added in other.get("properties", {}).items():
        properties[name] = {**added, **properties.get(name, {})}
    required = list(dict.fromkeys([*node.get("required", ()), *other.get("required", ())]))
    descriptions = dict.fromkeys(filter(None, (node.get("description"), other.get("description"))))
    if properties.keys() - other.get("properties", {}).keys():
        other = {name: value for name, value in other.items() if name != "additionalProperties"}
    merged = {
        "properties": properties,
        "required": required,
        "description": "\n".join(descriptions),
    }
    node.update({**other, **node, **{name: value for name, value in merged.items() if value}})


def _either(members: list[Json], shared: Json) -> Json:
    """Every property that any member has, required only if all members require it."""
    if len(members) == 1:
        return members[0]
    forms: dict[str, list[Json]] = {}
    for member in members:
        for name, form in member.get("properties", {}).items():
            forms.setdefault(name, []).append(form)
    required = [
        name
        for name in members[0].get("required", ())
        if all(name in member.get("required", ()) for member in members)
    ]
    # A member that narrows a shared property does so for its own case only.
    properties = {name: any_of(each) for name, each in forms.items() if not shared.get(name)}
    return {"properties": properties, "required": required}


def _outline(member: Json) -> Json:
    """What tells a member from the others, without repeating the schemas of its properties."""
    outline: Json = {
        name: member[name] for name in ("description", "required", "not") if name in member
    }
    if properties := member.get("properties"):
        outline["properties"] = {
            name: {key: form[key] for key in ("const", "enum") if key in form}
            for name, form in properties.items()
        }
    return outline
