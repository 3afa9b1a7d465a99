"""The rules of Bedrock's Converse API: botocore's service model, and those stated in prose.

This imports nothing of agentloop. Each check raises `ValueError` with the rule that is broken.
"""

import base64
import json
import re
from functools import cache
from itertools import groupby
from urllib.parse import unquote

import botocore.session
from vendor_rules import SIGNATURES, check_any_tool, check_claude, require

TYPES = {"string": str, "blob": str, "integer": int, "float": int | float, "boolean": bool}
TYPES |= {"list": list, "map": dict, "structure": dict}


@cache
def service():
    return botocore.session.get_session().get_service_model("bedrock-runtime")


def check_shape(value, shape, at):
    """botocore's own validator passes over patterns, enums and upper bounds."""
    if getattr(shape, "is_document_type", False):
        return
    kind, facts = shape.type_name, shape.metadata
    require(isinstance(value, TYPES[kind]), f"{at} is no {kind}")
    value = base64.b64decode(value, validate=True) if kind == "blob" else value
    size = value if isinstance(value, int | float) else len(value)
    require(facts.get("min", size) <= size <= facts.get("max", size), f"{at} is out of bounds")
    require(value in facts.get("enum", [value]), f"{at} is not listed")
    require("pattern" not in facts or re.fullmatch(facts["pattern"], value), f"{at} is illegal")
    if kind == "structure":
        require(value.keys() <= shape.members.keys(), f"{at} has an extraneous key")
        require(value.keys() >= set(shape.required_members), f"{at} lacks a key")
        require(not shape.is_tagged_union or len(value) == 1, f"{at} must have one key")
        for name, member in value.items():
            check_shape(member, shape.members[name], f"{at}.{name}")
    for member in value if kind == "list" else ():
        check_shape(member, shape.member, at)


def model_of(request):
    return unquote(request.path.partition("?")[0].split("/")[-2])


def check_request(request):
    """Check a request that a server received, and return its turns as Bedrock merges them."""
    body, model = request.json, model_of(request)
    operation = "ConverseStream" if "/converse-stream" in request.path else "Converse"
    check_shape({**body, "modelId": model}, service().operation_model(operation).input_shape, "")
    require(all(message["content"] for message in body["messages"]), "a message is empty")
    turns = [
        (role, [block for message in run for block in message["content"]])
        for role, run in groupby(body["messages"], lambda message: message["role"])
    ]
    require(turns[0][0] == turns[-1][0] == "user", "the user must begin and end")
    check_calls(turns, "toolConfig" in body)
    for role, blocks in turns:
        check_turn(role, blocks, model)
    check_files([inner for _, blocks in turns for inner in with_results_opened(blocks)])
    require(request.body.count(b'"cachePoint"') <= 4, "more than 4 cache points")
    require(b'"cachePoint"' not in request.body or re.search("claude|nova", model), "no caching")
    for spec in (
        t["toolSpec"] for t in body.get("toolConfig", {}).get("tools", ()) if "toolSpec" in t
    ):
        if spec.get("strict") or "claude" in model:
            check_claude(spec["name"], spec["inputSchema"]["json"], spec.get("strict"))
        else:
            check_any_tool(spec["name"], spec["inputSchema"]["json"])
    if form := body.get("outputConfig", {}).get("textFormat"):
        named = form["structure"]["jsonSchema"]
        check_claude(named["name"], json.loads(named["schema"]), strict=True)
    return turns


def check_calls(turns, has_tools):
    ids, waiting = set(), []
    for role, blocks in turns:
        calls = [block["toolUse"] for block in blocks if "toolUse" in block]
        results = [block["toolResult"]["toolUseId"] for block in blocks if "toolResult" in block]
        require(has_tools or not (calls or results), "the toolConfig field must be defined")
        for call in calls:
            require(call["toolUseId"] not in ids, "ids must be unique")
            require(isinstance(call["input"], dict), "arguments are no object")
            ids.add(call["toolUseId"])
        if role == "user":
            require(sorted(results) == sorted(waiting), "each call needs its result at once")
            require(all("toolResult" in b for b in blocks[: len(results)]), "results come first")
        else:
            hosted = [call["toolUseId"] for call in calls if "type" in call]
            require(results == hosted, "a system tool has no result")
            waiting = [call["toolUseId"] for call in calls if "type" not in call]


def check_turn(role, blocks, model):
    kinds = {kind for block in blocks for kind in block} - {"cachePoint"}
    for block in with_results_opened(blocks):
        require(block.get("text", "?").strip(), "a text field is blank")
    require("document" not in kinds or "text" in kinds, "a document needs a text block")
    if role == "assistant":
        require(not kinds & {"image", "document", "video"}, "media from the assistant")
        require("reasoningContent" not in blocks[-1], "a turn ends in reasoning")
    elif "toolResult" in kinds:
        require(all(b["toolResult"]["content"] for b in blocks if "toolResult" in b), "no content")
        require("claude" not in model or "document" not in kinds, "a document beside results")
        alone = not re.search("llama|mistral|palmyra", model) or kinds == {"toolResult"}
        require(alone, "other blocks and tool result blocks cannot be provided in the same turn")


def with_results_opened(blocks):
    for block in blocks:
        yield from block["toolResult"]["content"] if "toolResult" in block else [block]


def check_files(blocks):
    names = [block["document"]["name"] for block in blocks if "document" in block]
    require(len(set(names)) == len(names), "duplicate document names")
    for name in names:
        require(re.fullmatch(r"[A-Za-z0-9()\[\]-]+( [A-Za-z0-9()\[\]-]+)*", name), "illegal name")
    require(len(names) <= 5, "you can't include more than 5 documents")
    require(sum("image" in block for block in blocks) <= 20, "too many images")
    for kind, file in ((k, b[k]) for b in blocks for k in ("image", "document") if k in b):
        signature = SIGNATURES.get(
            f"{'image' if kind == 'image' else 'application'}/{file['format']}"
        )
        if signature and (data := file["source"].get("bytes")):
            require(base64.b64decode(data).startswith(signature), f"the {kind} is not of its type")
