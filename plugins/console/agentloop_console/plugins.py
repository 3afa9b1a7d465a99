"""The `plugins` command: what is installed, where from, what it needs, and what fails to load."""

import inspect
import os
from collections.abc import Iterator
from typing import Any, get_args

from agentloop import Settings, discovery
from agentloop.errors import ConfigurationError
from agentloop_console.terminal import as_json, one_line, reserved_stdout, say


def plugins(*, json: bool) -> None:
    """Load each plugin, and print what it says about itself."""
    with reserved_stdout():
        found = {kind: list(_examine(kind)) for kind in get_args(discovery.Kind)}
    if json:
        say(as_json(found))
        return
    for kind, listed in found.items():
        say(kind.replace("_", " ").capitalize(), bold=True)
        for plugin in listed:
            _print(plugin)
        if not listed:
            say("  none installed")


def _examine(kind: discovery.Kind) -> Iterator[dict[str, Any]]:
    env = Settings(os.environ).env
    for entry in discovery.installed(kind):
        error = None
        try:
            plugin = discovery.load(kind, discovery.full_name(entry))
            summary = (inspect.getdoc(plugin) or "").partition("\n")[0]
            if not isinstance(info := getattr(plugin, "info", None), discovery.ProviderInfo):
                info = discovery.ProviderInfo(summary)
        except ConfigurationError as failure:
            info, error = discovery.ProviderInfo(""), str(failure)
        yield {
            "name": entry.name,
            "distribution": discovery.distribution(entry),
            "summary": info.summary,
            "features": info.features,
            "required": info.required,
            "optional": info.optional,
            "missing": [name for name in info.required if name not in env],
            "error": error,
        }


def _print(plugin: dict[str, Any]) -> None:
    say(f"  {one_line(plugin['name'])}", fg="cyan", nl=False)
    say(f" ({one_line(plugin['distribution'])})", dim=True)
    if plugin["error"]:
        say(f"    {one_line(plugin['error'])}", fg="red")
    if plugin["summary"]:
        say(f"    {one_line(plugin['summary'])}")
    needs = [f"{n} ({'not set' if n in plugin['missing'] else 'set'})" for n in plugin["required"]]
    lists = {"supports": plugin["features"], "needs": needs, "reads": plugin["optional"]}
    for label, words in lists.items():
        if words:
            say(f"    {label}: {one_line(', '.join(words))}")
