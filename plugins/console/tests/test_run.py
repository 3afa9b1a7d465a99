"""`run`: what goes to stdout and stderr, the exit codes, and the options."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from agentloop_openai.testing import chat_reply

from agentloop.testing import Reply, call

COMMAND = [sys.executable, "-m", "agentloop_console"]
ESCAPES = "\x1b[2J\x1b]52;c;aGk=\x07\x9b1m\r[bold]x"
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def test_a_pipe_gets_the_answer_and_nothing_else(agentloop, server):
    server.add(chat_reply("Let me see.", call("add", a=1, b=2)), chat_reply("It is ", "3."))
    done = agentloop("run", "--tools", "tools.py", "--system", "Be brief.", "Add", "them")
    assert (done.code, done.out) == (0, "It is 3.\n")
    assert done.err.startswith("Let me see.\n> add(a=1, b=2)\n< add (")
    assert "completed on compatible:scripted: 2 model calls, 1 tool call, 20 tokens" in done.err
    sent = [message.get("content") for message in server.requests[1].json["messages"]]
    assert sent == ["Be brief.", "Add them", "Let me see.", "3"]


def test_text_of_a_failed_attempt_stays_out_of_the_pipe(agentloop, server):
    half = Reply.sse([{"choices": [{"index": 0, "delta": {"content": "Wrong"}}]}])
    server.add(half, chat_reply("Right"))
    done = agentloop("run", "Hi")
    assert done.out == "Right\n"
    assert "Trying again" in done.err


def test_what_tools_and_their_children_print_goes_to_stderr(agentloop, server):
    Path("loud.py").write_text(
        "import os\nprint('one')\ndef shout():\n    print('two')\n    os.system('echo three')"
    )
    server.add(chat_reply(call("shout")), chat_reply("Done."))
    done = agentloop("run", "-t", "loud.py", "--json", "Go")
    assert done.json["text"] == "Done."
    assert {"one", "two", "three"} <= set(done.err.split())


def test_direction_controls_reorder_nothing(agentloop, server):
    controls = (
        "\u061c\u200e\u200f\u2028\u2029\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
    )
    text = f"שלום{controls}"
    server.add(chat_reply(text, call("refund", order=text)), chat_reply(text))
    paused = agentloop("run", "-t", "tools.py", "Go")
    answered = agentloop("resume", "last", "Never mind")
    shown, exact = agentloop("show", "last"), agentloop("show", "last", "--json")
    assert 'refund(order="שלום\\u061c' in paused.err
    assert answered.out.startswith("שלום\\u061c")
    for done in (paused, answered, shown, exact):
        assert set(controls).isdisjoint(done.out + done.err)
    assert exact.json["messages"][-1]["content"][0]["text"] == text


def test_escape_codes_stay_text_everywhere(agentloop, server):
    Path("echo.py").write_text("def echo(text: str):\n    raise ValueError(text)")
    server.add(
        Reply({"error": {"message": ESCAPES}}, 500),
        chat_reply(ESCAPES, call("echo", text=ESCAPES), call(ESCAPES)),
        chat_reply(ESCAPES),
    )
    done = agentloop("run", "-t", "echo.py", "-m", f"compatible:{ESCAPES}", ESCAPES)
    assert done.out == "\\x1b[2J\\x1b]52;c;aGk=\\x07\\x9b1m\\r[bold]x\n"
    exact = agentloop("show", "last", "--json")
    assert exact.json["messages"][-1]["content"][0]["text"] == ESCAPES
    for each in (done, exact, agentloop("show", "last"), agentloop("runs")):
        assert not set(each.out + each.err) & set("\x1b\x07\x9b\r")


@pytest.mark.parametrize(
    ("reply", "options", "code", "words"),
    [
        (chat_reply("No.", finish="content_filter"), [], 3, "refused"),
        (chat_reply("Cut", finish="length"), [], 4, "--max-tokens"),
        (chat_reply(call("add", a=1, b=1)), ["--max-iterations", 2], 5, "--max-iterations"),
        (chat_reply(call("add", a=1, b=1)), ["--spend-tokens", 20], 5, "spent 30 tokens"),
        (Reply(delay_seconds=30), ["--deadline", 0.1], 5, "--deadline"),
        (Reply({"error": {"message": "No such key"}}, 401), [], 6, "No such key"),
        (chat_reply(call("refund", order="7")), [], 7, "--approve="),
        (chat_reply(call("add", a=1, b=1)), ["--ask", "a*"], 7, "add(a=1, b=1)"),
        (None, ["--ask", "ad"], 2, "matches no tool"),
        (None, ["--model", "nobody"], 2, "No provider named 'nobody'"),
        (None, ["--hook", "nobody"], 2, "No hook named 'nobody'"),
        (None, ["--hosted", "web_search"], 2, "cannot run the hosted tool web_search"),
        (None, ["--spend-usd", 1], 2, "price of compatible:scripted"),
        (None, ["--deadline", "nan"], 2, "not a finite number"),
        (None, ["--store", "tools.py"], 1, "other kind of file"),
    ],
)
def test_the_exit_code_and_a_sentence_say_how_it_ended(
    agentloop, server, reply, options, code, words
):
    server.default = reply
    done = agentloop("run", "-t", "tools.py", *options, "Go")
    assert done.code == code
    assert words in done.err
    assert "Traceback" not in done.err
    assert bool(done.out) == (code in (3, 4))
    assert reply or not server.requests


def test_a_tool_that_exits_fails_its_call_and_not_the_command(agentloop, server):
    Path("quits.py").write_text("def leave():\n    raise SystemExit(0)")
    server.add(chat_reply(call("leave")), chat_reply("It failed."))
    done = agentloop("run", "-t", "quits.py", "Go")
    assert (done.code, done.out) == (0, "It failed.\n")
    assert "< leave (failed)" in done.err


GUARD = """
from agentloop import Deny, hookimpl
class guard:
    @hookimpl
    def before_prompt(self, message):
        return Deny("It is secret.") if "canary" in message.text else None
"""


def test_a_blocked_prompt_has_its_code_and_is_kept_nowhere(agentloop, server, install, home):
    install("prompt_guard", GUARD, hooks="guard")
    server.default = chat_reply("Yes.")
    first = agentloop("run", "--hook", "guard", "canary")
    assert (first.code, "It is secret." in first.err) == (8, True)
    agentloop("run", "--hook", "guard", "Hello")
    later = agentloop("resume", "last", "canary")
    assert (later.code, "To go on" in first.err + later.err) == (8, False)
    assert [each["prompt"] for each in agentloop("runs", "--json").json] == ["Hello"]
    assert b"canary" not in b"".join(file.read_bytes() for file in home.rglob("*.*"))


def test_json_describes_a_failure_too(agentloop, server):
    server.add(Reply({"error": {"message": "No such key"}}, 401))
    record = agentloop("run", "--json", "Go").json
    assert (record["status"], record["text"]) == ("provider_error", None)
    assert "No such key" in record["error"]
    assert record["id"] == record["summary"]["conversation_id"]


def test_a_traceback_comes_on_request(agentloop):
    os.environ["AGENTLOOP_DEBUG"] = "1"
    assert "Traceback" in agentloop("run", "-m", "nobody", "Go").err


def test_piped_input_goes_before_the_prompt_or_is_the_prompt(agentloop, server):
    server.default = chat_reply("Yes.")
    agentloop("run", "Sum up", stdin="\ufeffcafé\n".encode())
    agentloop("run", stdin=b"Alone\n")
    sent = [request.json["messages"][0]["content"] for request in server.requests]
    assert sent == ["café\n\nSum up", "Alone"]
    assert "Give a prompt" in agentloop("run", stdin=b" \n").err


def test_a_schema_gives_only_checked_json(agentloop, server):
    Path("schema.json").write_text(json.dumps(SCHEMA))
    server.add(chat_reply('{"n": "x"}'), chat_reply('```json\n{"n": 4}\n```'))
    assert agentloop("run", "--schema", "schema.json", "Go").json == {"n": 4}
    assert "\nagentloop\n  That answer does not fit" in agentloop("show", "last").out
    server.add(chat_reply('{"n"', finish="length"))
    assert agentloop("run", "--schema", "schema.json", "Go")[:2] == (4, "")


def test_a_dollar_limit_brings_the_prices(agentloop, server):
    server.default = chat_reply(call("add", a=1, b=1))
    os.environ.update(OPENAI_API_KEY="k", OPENAI_BASE_URL=server.url, OPENAI_API="completions")
    done = agentloop("run", "-m", "openai:gpt-4o", "-t", "tools.py", "--spend-usd", 0.0001, "Go")
    assert (done.code, len(server.requests)) == (5, 2)
    assert "$0.000" in agentloop("runs").out


def test_mcp_tools_are_offered(agentloop, server):
    Path("server.py").write_text(
        "from mcp.server import MCPServer\n"
        "app = MCPServer('shop')\n"
        "@app.tool()\n"
        "def stock(item: str) -> str:\n    return f'12 of {item}'\n"
        "app.run()"
    )
    config = {"mcpServers": {"shop": {"command": sys.executable, "args": ["server.py"]}}}
    Path("mcp.json").write_text(json.dumps(config))
    server.add(chat_reply(call("shop_stock", item="tea")), chat_reply("Twelve."))
    assert agentloop("run", "--mcp", "mcp.json", "Go").out == "Twelve.\n"
    assert "12 of tea" in server.requests[1].json["messages"][-1]["content"]


def test_mcp_without_its_plugin_says_how_to_install_it(agentloop, monkeypatch):
    monkeypatch.setitem(sys.modules, "agentloop_mcp", None)
    assert 'pip install ".[mcp]"' in agentloop("run", "--mcp", "tools.py", "Go").err


def test_no_save_leaves_nothing_on_disk(agentloop, server, home):
    server.add(chat_reply("Yes."))
    assert agentloop("run", "--no-save", "--json", "Go").json["id"] is None
    assert not home.exists()


def test_a_closed_pipe_is_quiet(server):
    server.add(chat_reply("Yes."))
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "run", "Go"], input=b"", stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_leaves_a_conversation_that_can_be_resumed(agentloop, server, number, code):
    def interrupt(request):
        process.send_signal(number)
        return Reply(delay_seconds=30)

    server.add(interrupt, chat_reply("Done."))
    with subprocess.Popen(
        [*COMMAND, "run", "Go"],
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        # A background job's children inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == code
    assert agentloop("runs", "--json").json[0]["status"] == "cancelled"
    assert agentloop("resume", "last").out == "Done.\n"


def test_a_file_in_a_reply_is_named(agentloop):
    Path("artist.py").write_text(
        "from agentloop import Agent\n"
        "from agentloop.testing import FakeClient\n"
        "from agentloop.provider import ModelResponse, Usage\n"
        "from agentloop.transcript import ImagePart\n"
        "drawn = [ImagePart.from_bytes(b'png', 'image/png')]\n"
        "reply = ModelResponse(\n"
        "    content=drawn, stop_reason='end_turn', usage=Usage(), model='m', provider='p'\n"
        ")\n"
        "agent = Agent(client=FakeClient(reply))\n"
    )
    done = agentloop("run", "--agent", "./artist.py:agent", "Draw")
    assert (done.code, done.out) == (0, "")
    assert "image (image/png)" in done.err
