"""Declares the commands. Each imports its work only when it runs, so help comes at once."""

import os
import re
import sys
from collections.abc import Callable
from functools import reduce
from importlib import import_module
from typing import Any

import click

Decorator = Callable[[Any], Any]
Completer = Callable[[click.Context, click.Parameter, str], list[str]]


class _Amount(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not (number := super().convert(value, param, ctx)) < float("inf"):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


class _Store(click.Path):
    """A file or a URL. No error repeats what may hold a password."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if re.match(r"[a-z][a-z0-9+.-]+://", text := str(value).strip(), re.IGNORECASE):
            return text
        if re.search(r":[^\\]*:.*@|:[^/\\]*@|password\s*=", text, re.IGNORECASE):
            self.fail("Write a database as a URL: postgresql://USER@HOST/DATABASE.", param, ctx)
        return super().convert(value, param, ctx)


def _absolute(context: click.Context, parameter: click.Parameter, paths: tuple[str, ...]) -> Any:
    """Links are not followed: the shell's `<(...)` is one, and leads to no name."""
    return tuple(map(os.path.abspath, paths))


def _plugin_names(kind: Any) -> Completer:
    def complete(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
        from agentloop.discovery import installed

        return [entry.name for entry in installed(kind) if entry.name.startswith(start)]

    return complete


def _ids(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    from agentloop.errors import AgentLoopError
    from agentloop_console.archive import Archive

    try:
        with Archive(context.params.get("store")) as archive:
            ids = ["last", *(each.id for each in archive.store.conversations())]
    except AgentLoopError:
        return []
    # A shell puts a completion on the command line as it is.
    return [each for each in ids if each.startswith(start) and re.fullmatch(r"[\w.-]+", each)]


def _files(*names: str, help: str) -> Decorator:
    return click.option(*names, type=FILE, multiple=True, callback=_absolute, help=help)


def _plugins(name: str, kind: str, help: str) -> Decorator:
    complete = _plugin_names(kind)
    return click.option(name, metavar="NAME", multiple=True, shell_complete=complete, help=help)


def _count(*names: str, **settings: Any) -> Decorator:
    return click.option(*names, type=click.IntRange(min=1), metavar="N", **settings)


def _amount(*names: str, **settings: Any) -> Decorator:
    return click.option(*names, type=_Amount(min=0, min_open=True), **settings)


def _store(*, must_exist: bool, help: str) -> Decorator:
    kind = _Store(exists=must_exist, dir_okay=False)
    return click.option("--store", type=kind, metavar="FILE|URL", help=help)


def _together(*decorators: Decorator) -> Decorator:
    return lambda command: reduce(lambda done, each: each(done), reversed(decorators), command)


FILE = click.Path(exists=True, dir_okay=False)

prompt = click.argument("prompt", nargs=-1)
conversation = click.argument("id", shell_complete=_ids)
mcp_config = click.argument("config", type=FILE)
json = click.option("--json", is_flag=True, help="Print JSON.")
schema = click.option("--schema", type=FILE, help="Answer in JSON that fits this JSON Schema.")
fresh = click.option("--fresh", is_flag=True, help="Ignore the options saved with ID.")
stored = _store(must_exist=True, help="Use this SQLite file or database, and not your own store.")
env_file = _files(
    "--env-file", help="Set the variables in this file, over the shell's. Repeatable."
)
agent = _together(
    click.option("--agent", metavar="MODULE:NAME", help="Run this Agent of your program."),
    click.option(
        "--model",
        "-m",
        metavar="PROVIDER[:MODEL]",
        shell_complete=_plugin_names("providers"),
        help="By default, LLM_PROVIDER, or the one provider whose key is set.",
    ),
    click.option("--system", "-s", help="The system prompt."),
    _files("--tools", "-t", help="Offer the functions of this Python file. Repeatable."),
    _files("--mcp", help="Offer the tools of the servers in this MCP config. Repeatable."),
    click.option(
        "--ask",
        metavar="TOOL",
        multiple=True,
        help="Calls of this tool wait for approval. * matches any text. Repeatable.",
    ),
    _plugins("--hosted", "hosted_tools", "Offer a tool that the provider runs. Repeatable."),
    _plugins("--hook", "hooks", "Switch on an installed hook. Repeatable."),
    _files("--attach", "-a", help="Send an image, a PDF or a text file. Repeatable."),
    env_file,
    _count("--max-tokens", help="The allowance for one reply."),
    _count("--max-iterations", help="The most model calls in a run."),
    _amount("--deadline", "deadline_seconds", metavar="SECONDS", help="The longest run."),
    _count("--spend-tokens", help="Stop once this many tokens are used."),
    _amount("--spend-usd", metavar="DOLLARS", help="Stop once this much is spent."),
    _store(must_exist=False, help="Save in this SQLite file or database."),
)
no_save = click.option("--no-save", is_flag=True, help="Keep nothing on disk.")


def _run_command(module: str, function: str, options: dict[str, Any]) -> None:
    # Where rich is installed, httpx imports it for a command of its own, which slows each start.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    from agentloop_console.failures import reported

    with reported():
        getattr(import_module(f"agentloop_console.{module}"), function)(**options)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="agentloop-console")
def main() -> None:
    """Run tool-using conversations with any model provider."""


@main.command()
@_together(prompt, agent, no_save, schema, json)
def run(**options: Any) -> None:
    """Answer a prompt.

    Piped input goes before PROMPT. The answer goes to stdout, and all else to stderr.
    """
    _run_command("answer", "run", options)


@main.command()
@click.argument("id", required=False, shell_complete=_ids)
@_together(agent, no_save, fresh)
@click.option("--plain", is_flag=True, help="No Markdown, and no input line during a turn.")
def chat(**options: Any) -> None:
    """Talk in the terminal.

    With ID, go on with that conversation or transcript file.
    """
    _run_command("chat", "chat", options)


@main.command()
@_together(conversation, prompt)
@click.option("--approve", metavar="CALL", multiple=True, help="Allow this call. Repeatable.")
@click.option("--deny", metavar="CALL", multiple=True, help="Refuse this call. Repeatable.")
@click.option(
    "--edit",
    metavar="CALL JSON",
    nargs=2,
    multiple=True,
    help="Allow this call with these arguments. Repeatable.",
)
@click.option(
    "--result",
    metavar="CALL TEXT",
    nargs=2,
    multiple=True,
    help="The result of this call of an external tool. Repeatable.",
)
@_together(agent, no_save, fresh, schema, json)
def resume(**options: Any) -> None:
    """Go on with a conversation, on any provider.

    It gets its earlier options back, under those given now. Without PROMPT, it finishes what was
    left. ID is an id or its start, "last", or a transcript's .json file.
    """
    _run_command("answer", "resume", options)


@main.command()
@_count("--limit", "-n", default=20, help="How many to list.")
@click.option("--status", help="Only those with this status, such as awaiting_approval.")
@click.option("--correlation-id", help="Only those with this correlation id.")
@_together(stored, json)
def runs(**options: Any) -> None:
    """List saved conversations, newest first."""
    _run_command("history", "runs", options)


@main.command()
@click.option("--full", is_flag=True, help="Do not fold long results.")
@_together(conversation, stored, json)
def show(**options: Any) -> None:
    """Print a conversation or a transcript file."""
    _run_command("history", "show", options)


@main.command()
@_together(conversation, stored)
def delete(**options: Any) -> None:
    """Erase a saved conversation."""
    _run_command("history", "delete", options)


@main.command()
@click.argument("ids", metavar="[ID]...", nargs=-1, shell_complete=_ids)
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, allow_dash=True),
    default="agentloop-report.html",
    help="The page to write, or - for stdout.",
)
@_count("--limit", "-n", default=1000, help="How many conversations.")
@click.option("--content", is_flag=True, help="Include prompts, replies, arguments and results.")
@stored
def report(**options: Any) -> None:
    """Write an HTML page on outcomes, cost and time.

    It covers each ID, or else the newest conversations.
    """
    _run_command("report", "report", options)


@main.command()
@click.option(
    "--model",
    "-m",
    metavar="PROVIDER[:MODEL]",
    multiple=True,
    shell_complete=_plugin_names("providers"),
    help="By default, LLM_PROVIDER, or the one provider whose key is set. Repeatable.",
)
@click.option("--only", metavar="TRIAL", multiple=True, help="Run just this trial. Repeatable.")
@_plugins("--hosted", "hosted_tools", "Also try this tool that the provider runs. Repeatable.")
@_count("--max-tokens", default=2048, help="The allowance for one reply.")
@_amount("--deadline", "deadline_seconds", metavar="SECONDS", default=180, help="The longest run.")
@click.option("--yes", "-y", is_flag=True, help="Accept the cost without being asked.")
@_together(env_file, json)
def check(**options: Any) -> None:
    """Try a provider live, with your own key.

    It says first what that may cost. The table on stdout is safe to paste into a bug report.
    """
    _run_command("check", "check", options)


@main.command()
@json
def plugins(**options: Any) -> None:
    """List installed providers, hosted tools, hooks and stores."""
    _run_command("plugins", "plugins", options)


@main.command()
@_together(mcp_config, click.argument("server"))
def sign_in(**options: Any) -> None:
    """Sign in to an MCP server, in the browser.

    SERVER is its name in the MCP config CONFIG. Later runs, and your own programs, use its tokens.
    """
    _run_command("mcp", "sign_in", options)


@main.command()
@_together(mcp_config, click.argument("server"))
def sign_out(**options: Any) -> None:
    """Erase your tokens for an MCP server."""
    _run_command("mcp", "sign_out", options)


@main.command()
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", default=8000, help="The port.")
@click.option("--static", type=click.Path(True, False), help="Serve this folder's files at /.")
@click.option("--origin", metavar="URL", multiple=True, help="Let its pages call. Repeatable.")
@_together(agent, no_save)
def serve(**options: Any) -> None:
    """Serve an agent to a chat window, for development.

    It listens on 127.0.0.1, and nobody has to sign in.
    """
    _run_command("serve", "serve", options)


@main.command()
@click.argument("name")
def new_provider(**options: Any) -> None:
    """Write a provider package to start from.

    It goes in a new folder, agentloop-NAME.
    """
    _run_command("scaffold", "new_plugin", {"kind": "provider", **options})


@main.command()
@click.argument("kind", type=click.Choice(["provider", "hosted-tool", "observer", "store"]))
@click.argument("name")
def new_plugin(**options: Any) -> None:
    """Write a plugin of any kind to start from.

    It goes in a new folder, agentloop-NAME.
    """
    _run_command("scaffold", "new_plugin", options)
