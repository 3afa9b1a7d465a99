"""The files that users bring, as they really save them."""

import json
import os
from pathlib import Path

import pytest
from agentloop_console import inputs
from agentloop_openai.testing import chat_reply

from agentloop import Transcript
from agentloop.errors import ConfigurationError
from agentloop.tools import by_name

SAVED = pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: f"\n\n{text}".replace("\n", " \t\n").rstrip("\n").encode(),
    ],
    ids=["clean", "windows", "padded"],
)


def written(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return os.path.abspath(name)


@SAVED
def test_a_tools_file_offers_what_it_defines_and_not_what_it_imports(save):
    written("neighbour.py", "from agentloop import tool\n@tool\ndef theirs(): ...\ndef lent(): ...")
    source = """from __future__ import annotations
from dataclasses import dataclass
from functools import cache
from os.path import join
from neighbour import *
from agentloop import tool

@dataclass
class Item:
    name: str

def plain(item: Item): "Café"
async def waits(): ...
def _private(): theirs = 1
@cache
def cached(): ...
@tool(name="renamed")
def decorated(): ...
def risky(): ...
careful = tool(risky, name="careful", needs_approval=True)
borrowed = tool(lent)
alias = plain
also = join
"""
    tools = by_name(inputs.read_tools(written("json.py", save(source))))
    assert set(tools) == {"plain", "waits", "cached", "renamed", "careful", "lent"}
    assert tools["plain"].schema.description == "Café"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import os\n", "has no tools"),
        ("\nimport nothing_here", "line 2: ModuleNotFoundError"),
        ("def f(:", "SyntaxError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("def f(): ...".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_tools_file_is_named_with_its_cause(source, words):
    with pytest.raises(ConfigurationError, match=rf"bad\.py.*{words}"):
        inputs.read_tools(written("bad.py", source))


@SAVED
def test_an_env_file_is_read_as_meant(save):
    text = "# keys\nA=one\nexport B = 'two words' # why\n\n  C=\"é#\"\nD=\nE=${A}\n"
    variables = inputs.read_env(written(".env", save(text)))
    assert variables == {"A": "one", "B": "two words", "C": "é#", "D": "", "E": "${A}"}


@pytest.mark.parametrize(
    "line",
    ["KEY: sk-secret", "sk-secret", "set KEY=sk-secret", "$env:KEY=sk-secret", 'K="sk-secret'],
)
def test_a_bad_env_line_is_named_and_never_repeated(line):
    with pytest.raises(ConfigurationError, match=r"Line 3 of .*\.env") as caught:
        inputs.read_env(written(".env", f"A=1\n\n{line}\n"))
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_text_in_another_encoding_is_refused(encoding):
    with pytest.raises(ConfigurationError, match="Save it as UTF-8"):
        inputs.read_env(written(".env", "A=é".encode(encoding)))


def test_an_env_file_outranks_the_shell_and_its_key_is_never_saved(agentloop, server, home):
    os.environ["COMPATIBLE_API_KEY"] = "from-shell"
    server.add(chat_reply("Yes."))
    agentloop("run", "--env-file", written(".env", "COMPATIBLE_API_KEY=from-file"), "Go")
    assert server.requests[0].headers["authorization"] == "Bearer from-file"
    assert not any(b"from-file" in file.read_bytes() for file in home.rglob("*.*"))


@SAVED
def test_json_files_are_read_as_meant(save):
    schema, transcript = {"type": "object", "title": "é"}, Transcript()
    transcript.add_user_message("é")
    assert inputs.read_schema(written("s.json", save(json.dumps(schema, indent=1)))) == schema
    saved = save(transcript.model_dump_json(indent=1))
    assert inputs.read_transcript(written("t.json", saved)) == transcript


@pytest.mark.parametrize("content", ['{"type": "object",', "[]", b"\xff\xfe\x00"])
def test_bad_json_files_are_named(agentloop, content):
    name = written("bad.json", content)
    for done in (agentloop("run", "--schema", name, "Go"), agentloop("show", name)):
        assert done.code == 2
        assert "bad.json" in done.err


def test_attachments_are_media_or_text():
    names = [written("a.PNG", b"\x89PNG"), written("b.pdf", "%PDF"), written("c.csv", "\ufeffx,y")]
    image, document, *texts = inputs.read_prompt(["Look"], names, piped=False)
    assert (image.media_type, document.type, document.name) == ("image/png", "document", "b.pdf")
    assert texts == ["The file c.csv:\n\nx,y\n\n", "Look"]


def test_an_attachment_that_is_binary_or_huge_is_refused(agentloop):
    assert "Attach UTF-8 text" in agentloop("run", "-a", written("a.zip", b"PK\x00\xff"), "Go").err
    os.truncate("a.zip", 2**30)
    assert "over 32 MiB" in agentloop("run", "-a", "a.zip", "Go").err
