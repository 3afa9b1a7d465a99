"""Help, completion, and the reference page."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

from agentloop_console import failures
from agentloop_console.cli import main
from agentloop_openai.testing import chat_reply

from agentloop import Agent
from agentloop.summary import ConversationStatus

REFERENCE = Path(__file__).parents[3] / "docs" / "reference" / "command.md"


def test_help_imports_only_click():
    command = [sys.executable, "-X", "importtime", "-m", "agentloop_console", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {
        "agentloop",
        "pydantic",
        "jinja2",
        "prompt_toolkit",
        "rich",
        "dotenv",
        "sqlite3",
    }


def test_run_imports_nothing_that_only_other_commands_need(server):
    server.add(chat_reply("Yes."))
    command = [sys.executable, "-X", "importtime", "-m", "agentloop_console", "run", "Go"]
    done = subprocess.run(command, input="", capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"jinja2", "prompt_toolkit", "rich", "markdown_it", "pygments"}


def test_completion_knows_commands_plugins_and_ids(agentloop, server):
    server.add(chat_reply("Yes."))
    saved = agentloop("run", "--json", "Go").json["id"]
    os.environ["_AGENTLOOP_COMPLETE"] = "bash_complete"
    for words, expected in [("resu", "resume"), ("run -m comp", "compatible"), ("show ", saved)]:
        os.environ.update(COMP_WORDS=f"agentloop {words}", COMP_CWORD=str(words.count(" ") + 1))
        assert f"plain,{expected}\n" in agentloop().out


def test_the_reference_has_each_commands_usage_and_options():
    page = REFERENCE.read_text()
    sections = dict(re.findall(r"^## (.+)\n((?:(?!## ).*\n)*)", page, re.MULTILINE))
    assert set(main.commands) == {title for title in sections if title.islower()}
    for name, command in main.commands.items():
        text = sections[name]
        text += sections["Agent options"] if "#agent-options" in text else ""
        cells = " ".join(re.findall(r"^\| (`-.*?) \|", text, re.MULTILINE))
        options = {o for each in command.params for o in each.opts if o.startswith("-")}
        assert set(re.findall(r"`(-[\w-]+)", cells)) == options, name
        assert f"agentloop {name}" in text
        defaults = {p.name: p.default for p in inspect.signature(Agent).parameters.values()}
        for option in command.params:
            is_own = type(option.default) in (int, float)
            default = option.default if is_own else defaults.get(option.name)
            if type(default) in (int, float):
                assert re.search(rf"`{option.opts[0]} .* Default: {default:g}\.", text), option


def test_the_reference_has_every_exit_code():
    rows = dict(re.findall(r"^\| (\d+) \| (.*) \|$", REFERENCE.read_text(), re.MULTILINE))
    others = failures.BAD_INPUT, failures.CLOSED_PIPE, failures.TERMINATED
    assert set(map(int, rows)) == {*failures.EXIT_CODES.values(), *others}
    for status in ConversationStatus:
        assert f"`{status}`" in rows[str(failures.EXIT_CODES[status])]
