"""The vendors' stated rules for tools and media, written apart from the codecs that must keep them.

This imports nothing of agentloop. Each check raises `ValueError` with the rule that is broken.
"""

import base64
import re
import struct

from jsonschema import Draft202012Validator

ONE = ("items", "additionalProperties", "not", "contains", "propertyNames", "if", "then", "else")
MANY = ("anyOf", "oneOf", "allOf", "prefixItems")
NAMED = ("properties", "patternProperties", "$defs", "definitions")
BASICS = {"type", "properties", "required", "additionalProperties", "items", "enum", "const"}
BASICS |= {"anyOf", "$ref", "$defs", "title", "description"}
FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
META = Draft202012Validator(Draft202012Validator.META_SCHEMA)


def require(condition, rule):
    if not condition:
        raise ValueError(rule)


def subschemas(schema, depth=0):
    """Each subschema, with the number of objects that it stands in."""
    if isinstance(schema, dict):
        yield schema, depth
        inner = [schema[key] for key in ONE if key in schema]
        inner += [member for key in MANY for member in schema.get(key, ())]
        inner += [member for key in NAMED for member in schema.get(key, {}).values()]
        for each in inner:
            yield from subschemas(each, depth + ("properties" in schema))


def kinds(node):
    return {node["type"]} if isinstance(node.get("type"), str) else set(node.get("type", ()))


def check_any_tool(name, schema):
    require(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name), "illegal name")
    require(META.is_valid(schema), "no JSON Schema 2020-12")
    require(schema.get("type") == "object", "the root must be an object")
    require(not schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not"}, "a union at the root")
    for node, _ in subschemas(schema):
        if (reference := node.get("$ref", "#")) != "#":
            require(reference.removeprefix("#/$defs/") in schema.get("$defs", ()), "a loose $ref")


def check_closed(node, keywords):
    require(node.keys() <= keywords, f"strict mode lacks {sorted(node.keys() - keywords)}")
    require(node.keys() & {"type", "anyOf", "allOf", "$ref", "enum", "const"}, "no type")
    require("object" not in kinds(node) or node.get("additionalProperties") is False, "open object")
    require(not re.search(r"\(\?<?[=!]|\\[1-9]", node.get("pattern", "")), "a lookaround")


def check_openai(name, schema, strict):
    check_any_tool(name, schema)
    require("properties" in schema, "an object schema is missing properties")
    nodes = list(subschemas(schema))
    for node, _ in nodes:
        require("array" not in kinds(node) or "items" in node, "an array schema is missing items")
    for node, depth in nodes if strict else ():
        check_closed(node, BASICS | BOUNDS | {"pattern", "format", "minItems", "maxItems"})
        require(set(node.get("required", ())) == set(node.get("properties", ())), "optional field")
        require(node.get("format", "date") in FORMATS, "an unknown format")
        require("$ref" not in node or len(node) == 1, "$ref has keywords beside it")
        require(depth <= 10, "more than 10 levels")
    if strict:
        require(sum(len(node.get("enum", ())) for node, _ in nodes) <= 1000, "too many values")
        require(
            sum(len(node.get("properties", ())) for node, _ in nodes) <= 5000, "too many fields"
        )


def check_claude(name, schema, strict):
    check_any_tool(name, schema)
    for key in schema.get("properties", ()):
        require(re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", key), f"illegal property {key!r}")
    for node, _ in subschemas(schema) if strict else ():
        check_closed(node, BASICS | {"allOf", "default", "pattern", "format", "minItems"})
        require(node.get("minItems", 0) <= 1, "minItems above 1")
        require(node.get("format", "uri") in {*FORMATS, "uri"}, "an unknown format")
        require(not {"anyOf", "type"} <= node.keys(), "anyOf beside type")
        require(not any(isinstance(v, list | dict) for v in node.get("enum", ())), "a complex enum")


def check_openai_and_claude(name, schema, strict):
    """A router may send a tool to either."""
    check_openai(name, schema, strict)
    check_claude(name, schema, strict)


def check_gemini(name, schema, strict):
    """Its subset of OpenAPI."""
    check_any_tool(name, schema)
    known = {"type", "format", "title", "description", "nullable", "enum", "items", "properties"}
    known |= {"required", "anyOf", "minimum", "maximum", "minItems", "maxItems", "default"}
    for node, _ in subschemas(schema):
        require(node.keys() <= known, f"unknown name {sorted(node.keys() - known)}")
        require(isinstance(node.get("type", ""), str), "a list of types")
        require(all(isinstance(value, str) for value in node.get("enum", ())), "an enum of no text")
        require("array" not in kinds(node) or "items" in node, "items is missing")
        require(set(node.get("required", ())) <= set(node.get("properties", ())), "not defined")
        for key in node.get("properties", ()):
            require(re.fullmatch(r"[A-Za-z_]\w{0,63}", key, re.ASCII), f"illegal property {key!r}")


def check_gemini_json(name, schema, strict):
    """The JSON Schema that generateContent reads."""
    require(re.fullmatch(r"[A-Za-z_][\w.:-]{0,127}", name, re.ASCII), "illegal name")
    check_any_tool("name", schema)
    known = BASICS - {"const"} | {"format", "prefixItems", "minItems", "maxItems", "oneOf"}
    known |= {"minimum", "maximum", "$id", "$anchor"}
    for node, _ in subschemas(schema):
        require(node.keys() <= known, f"unknown name {sorted(node.keys() - known)}")
        require("$ref" not in node or all(k[0] == "$" for k in node), "keywords beside $ref")
        require({type(v) for v in node.get("enum", ())} <= {str, int, float}, "an odd enum")
        require(set(node.get("required", ())) <= set(node.get("properties", ())), "not defined")
        for key in node.get("properties", ()):
            require(re.fullmatch(r"[A-Za-z_]\w{0,63}", key, re.ASCII), f"illegal property {key!r}")
    check_cycles(schema, schema, ("#",))


def check_cycles(node, root, within):
    if reference := node.get("$ref"):
        require(reference not in within, "a cycle through required properties")
        target = root if reference == "#" else root["$defs"][reference.rpartition("/")[2]]
        check_cycles(target, root, (*within, reference))
    inner = [node["properties"][name] for name in node.get("required", ())]
    for each in (*inner, *node.get("anyOf", ()), *filter(None, [node.get("items")])):
        check_cycles(each, root, within)


def check_kimi(name, schema, strict):
    check_any_tool(name, schema)
    for node, _ in subschemas(schema):
        require(not {"anyOf", "type"} <= node.keys(), "type must be in the items of anyOf")
        require("$ref" not in node or len(node) == 1, "conflicting keywords after $ref")
        require(all(isinstance(s, dict) for s in node.get("properties", {}).values()), "a boolean")


SIGNATURES = {
    "image/png": b"\x89PNG",
    "image/jpeg": b"\xff\xd8\xff",
    "image/gif": b"GIF8",
    "image/webp": b"RIFF",
    "application/pdf": b"%PDF",
}


def files_in(value):
    """The type and base64 of each file in a request of any API, or None and its URL."""
    if isinstance(value, dict):
        if value.get("type") == "base64":
            yield value["media_type"], value["data"]
        elif value.get("type") == "url" and "source" not in value and len(value) == 2:
            yield None, value["url"]
        for key in ("image_url", "file_data", "file_url"):
            url = value[key]["url"] if isinstance(value.get(key), dict) else value.get(key)
            if inline := re.fullmatch(r"data:(.*?);base64,(.*)", url or "", re.DOTALL):
                yield inline.groups()
            elif url:
                yield None, url
        value = list(value.values())
    for inner in value if isinstance(value, list) else ():
        yield from files_in(inner)


def check_media(body, *, claude):
    """What OpenAI and Anthropic take, and Anthropic's limits on the sides of images."""
    files = list(files_in(body))
    for media_type, data in files:
        if media_type is None:
            require(data.startswith("http"), "invalid image or file URL")
            continue
        require(media_type in SIGNATURES, f"unsupported image or file type {media_type}")
        content = base64.b64decode(data, validate=True)
        require(content.startswith(SIGNATURES[media_type]), "the image or file is not of its type")
        if claude and content[12:16] == b"IHDR":
            side = max(struct.unpack(">II", content[16:24]))
            require(side <= (2000 if len(files) > 20 else 8000), "an image has too many pixels")
