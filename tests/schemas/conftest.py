"""Published tool schemas, which are fetched into the user's cache on first use.

The MCP servers are only asked for their lists of tools, over stdio.
"""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from agentloop_mcp import MCPServers
from platformdirs import user_cache_path
from programs import node_environment

from agentloop import tool

BFCL = "bfcl-eval==2026.3.23"
# Each package, with its version, its program and that program's arguments.
MCP_SERVERS = {
    "@modelcontextprotocol/server-everything": ("2026.8.31", "mcp-server-everything", "stdio"),
    "@notionhq/notion-mcp-server": ("2.5.2", "notion-mcp-server"),
    "@playwright/mcp": ("0.0.83", "playwright-mcp"),
}
# BFCL names types as Python, Java and JavaScript do. None is any type.
TYPES = {
    **dict.fromkeys(["dict", "HashMap"], "object"),
    **dict.fromkeys(["tuple", "Array", "ArrayList"], "array"),
    **dict.fromkeys(["float", "double"], "number"),
    **dict.fromkeys(["String", "char"], "string"),
    **dict.fromkeys(["any", ""]),
    "long": "integer",
    "Boolean": "boolean",
}


def fetched(name, fetch):
    folder = user_cache_path("agentloop") / "test-schemas" / name
    if not (done := folder / "fetched").exists():
        shutil.rmtree(folder, ignore_errors=True)  # an interrupted download
        fetch(folder)
        done.touch()
    return folder


def with_json_types(schema):
    node = dict(schema)
    if kind := TYPES.get(given := node.pop("type", "any"), given):
        node["type"] = kind
    if "items" in node:
        node["items"] = with_json_types(node["items"])
    if "properties" in node:
        node["properties"] = {k: with_json_types(v) for k, v in node["properties"].items()}
    return node


def bfcl_functions(wheel):
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            is_data = name.startswith("bfcl_eval/data/") and name.endswith(".json")
            if is_data and "format_sensitivity" not in name:  # that one lists only ids
                for row in map(json.loads, filter(bytes.strip, archive.read(name).splitlines())):
                    if isinstance(row, dict):
                        yield from row.get("function") or [row] * ("parameters" in row)


@pytest.fixture(scope="session")
def bfcl_wheel():
    command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary", ":all:"]
    folder = fetched(BFCL, lambda to: subprocess.run([*command, "-d", to, BFCL], check=True))
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def bfcl(bfcl_wheel):
    """A tool for each distinct function. Many share a name, so they are numbered."""
    functions = {json.dumps(each): each for each in bfcl_functions(bfcl_wheel)}
    assert len(functions) > 3500
    return [
        tool(
            lambda **arguments: None,
            name=f"f{number}_{function['name'].replace('.', '_')}"[:64],
            description=function["description"],
            parameters=with_json_types(function["parameters"]),
        ).schema
        for number, function in enumerate(functions.values())
    ]


@pytest.fixture(scope="session")
def mcp():
    """The tools of all the servers."""
    path = node_environment()["PATH"]
    npm = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
    schemas = []
    for package, (version, program, *arguments) in MCP_SERVERS.items():

        def install(to, wanted=f"{package}@{version}"):
            subprocess.run(
                [*npm, "--prefix", to, wanted], env={**os.environ, "PATH": path}, check=True
            )

        command = fetched(f"{program}-{version}", install) / "node_modules" / ".bin" / program
        env = {"PATH": path, "DO_NOT_TRACK": "1"}
        entry = {"command": str(command), "args": arguments, "env": env}
        with MCPServers({"mcpServers": {program: entry}}) as servers:
            assert len(servers.tools) >= 13, package
            schemas += [each.schema for each in servers.tools]
    return schemas
