"""A scripted model for the manual's code: it calls the first tool once, and then answers.

It speaks each API, and makes up arguments and typed answers from their schemas.
"""

import json

from agentloop_anthropic.testing import messages_reply
from agentloop_batch.testing import BatchApis
from agentloop_bedrock.testing import converse_reply
from agentloop_gemini.testing import gemini_reply
from agentloop_openai.testing import chat_reply, responses_reply

from agentloop.testing import call

REPLIES = {"completions": chat_reply, "responses": responses_reply, "messages": messages_reply}
SAMPLES = {"string": "7", "integer": 7, "number": 7.0, "boolean": True, "null": None}


def sample(schema, root):
    if "$ref" in schema:
        return sample(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if "enum" in schema or "anyOf" in schema:
        return schema["enum"][0] if "enum" in schema else sample(schema["anyOf"][0], root)
    if schema.get("type") == "object":
        return {name: sample(inner, root) for name, inner in schema.get("properties", {}).items()}
    if schema.get("type") == "array":
        return [sample(schema.get("items", {}), root)]
    return SAMPLES[schema.get("type", "string")]


def output_schema(body):
    holder = body.get("text") or body.get("output_config") or {}
    chat = body.get("response_format", {}).get("json_schema", {})
    return holder.get("format", chat).get("schema")


def answer_as_gemini(request):
    schema = request.json.get("generationConfig", {}).get("responseJsonSchema")
    return gemini_reply(json.dumps(sample(schema, schema)) if schema else "7")(request)


BATCHES = BatchApis(lambda request: answer(request))


def answer(request):
    if "/batches" in request.path or "/files" in request.path:
        return BATCHES(request)
    if "contents" in request.json:
        return answer_as_gemini(request)
    if request.path.startswith("/model/"):
        return converse_reply("7")(request)
    body, reply = request.json, REPLIES[request.path.partition("?")[0].rpartition("/")[2]]
    tools = [each.get("function", each) for each in body.get("tools", ())]
    tools = [(t["name"], s) for t in tools if (s := t.get("parameters") or t.get("input_schema"))]
    history = json.dumps(body.get("messages") or body["input"])
    if tools and not any(
        mark in history for mark in ("tool_call_id", "_call_output", "tool_use_id")
    ):
        name, schema = tools[0]
        return reply(call(name, **sample(schema, schema)))(request)
    schema = output_schema(body)
    return reply(json.dumps(sample(schema, schema)) if schema else "7")(request)


def variables(url):
    """Every hosted provider, pointed at the scripted server."""
    env = {"LLM_PROVIDER": "openai", "MODAL_ENDPOINT_URL": url, "MODAL_ENDPOINT_MODEL": "scripted"}
    env |= {"MODAL_PROXY_TOKEN_ID": "wk-scripted", "MODAL_PROXY_TOKEN_SECRET": "ws-scripted"}
    env |= {"BEDROCK_API_KEY": "scripted-key", "BEDROCK_BASE_URL": url}
    for name in ("OPENAI", "OPENROUTER", "COMPATIBLE", "VLLM", "ANTHROPIC"):
        env[f"{name}_API_KEY"] = "scripted-key"
        env[f"{name}_BASE_URL"] = url if name == "ANTHROPIC" else f"{url}/v1"
    env |= {"GEMINI_API_KEY": "scripted-key", "GEMINI_BASE_URL": url}
    return env | {"COMPATIBLE_MODEL": "scripted", "VLLM_MODEL": "scripted"}
