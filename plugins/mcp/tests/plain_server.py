"""A stdio server of the older protocol, without the SDK, so that it starts at once and can be odd.

Its argument is JSON: `pages` of tools, a `pid_file`, `stubborn` to outlive its input, and an
`ignored` method that it never answers.
A call's `result` or `error` argument is what it answers with, and `add` names a new tool.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

plan = json.loads(sys.argv[1])
Path(plan["pid_file"]).write_text(str(os.getpid()))


def answer(method, params):
    if method == "initialize":
        info = {"name": "plain", "version": "1"}
        able = {"tools": {}} if plan["pages"] else {}
        return {
            "result": {"protocolVersion": "2025-06-18", "capabilities": able, "serverInfo": info}
        }
    if method == "tools/list" and plan["pages"]:
        page = int(params.get("cursor", 0))
        tools = [{"inputSchema": {"type": "object"}, **tool} for tool in plan["pages"][page]]
        more = plan.get("endless") or page + 1 < len(plan["pages"])
        cursor = {"nextCursor": str((page + 1) % len(plan["pages"]))} if more else {}
        return {"result": {"tools": tools, **cursor}}
    if method == "tools/call":
        arguments = params["arguments"]
        if "die" in arguments:
            os._exit(1)
        if "add" in arguments:
            plan["pages"][-1].append({"name": arguments["add"]})
            print(json.dumps({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}))
        print("." * arguments.get("noise", 0), file=sys.stderr)
        if "result" in arguments or "error" in arguments:
            return arguments
        return {"result": {"content": [{"type": "text", "text": f"{params['name']} {arguments}"}]}}
    return {"error": {"code": -32601, "message": "Method not found"}}


if plan.get("stubborn"):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
for line in sys.stdin:
    request = json.loads(line)
    if "id" in request and not plan.get("silent") and request["method"] != plan.get("ignored"):
        reply = answer(request["method"], request.get("params") or {})
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
if plan.get("stubborn"):
    time.sleep(60)
