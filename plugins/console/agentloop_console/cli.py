"""Declares the commands. Each imports its work when it runs, so that help comes at once."""

import os
import sys
from typing import Any

import click

FILE = click.Path(exists=True, dir_okay=False, resolve_path=True)
json_option = click.option("--json", is_flag=True, help="Print JSON.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Run tool-using conversations with any model provider."""


@main.command()
@click.argument("prompt", nargs=-1)
@click.option("--model", "-m", metavar="PROVIDER[:MODEL]", help="By default, LLM_PROVIDER.")
@click.option("--tools", "-t", type=FILE, multiple=True, help="Offer this file's functions.")
@click.option("--system", "-s", help="The system prompt.")
@json_option
def run(prompt: tuple[str, ...], json: bool, **given: Any) -> None:
    """Answer PROMPT, and any piped input."""
    from agentloop import Agent
    from agentloop_console.display import Display
    from agentloop_console.failures import EXIT_CODES, reported, sentence
    from agentloop_console.figures import summary_line
    from agentloop_console.inputs import read_prompt, read_tools
    from agentloop_console.terminal import as_json, note, reserved_stdout, say

    with reported(), reserved_stdout() as out:
        pieces = read_prompt(prompt, (), piped=True)
        tools = [each for path in given.pop("tools") for each in read_tools(path)]
        live = out.isatty() and not json
        display, text = Display(out if live else None), None
        with Agent.from_env(os.environ, tools, **given) as agent:
            stream = agent.stream(pieces)
            try:
                with stream:
                    for event in stream:
                        display.show(event)
                text = stream.result.text
            except Exception as error:
                display.end_line()
                note(f"Error: {sentence(error)}", fg="red")
        if summary := stream.summary:
            if json:
                say(as_json({"text": text, "summary": summary.model_dump(mode="json")}), file=out)
            elif text and not live:
                say(text.removesuffix("\n"), file=out)
            note(summary_line([summary]))
            sys.exit(EXIT_CODES[summary.status])


@main.command()
@json_option
def plugins(json: bool) -> None:
    """List the installed providers, hosted tools and hooks."""
    from agentloop_console.failures import reported
    from agentloop_console.plugins import list_plugins

    with reported():
        list_plugins(json=json)
