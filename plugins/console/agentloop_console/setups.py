"""The options that make an agent, and how a resumed conversation gets them back."""

import fnmatch
import hashlib
import logging
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from agentloop import Agent, SpendLimit, SummaryOptions, discovery, tool
from agentloop.errors import ConfigurationError
from agentloop.record import Json, Record, Text
from agentloop.store import Store
from agentloop.tools import AnyTool, by_name
from agentloop_console import mcp
from agentloop_console.inputs import read_env, read_tools
from agentloop_console.terminal import note, one_line

_LIMITS = {"max_tokens", "max_iterations", "deadline_seconds"}


class Setup(Record):
    """What was given on the command line. It holds the paths of files, and never their secrets.

    Attributes:
        folder: Where the tools run, since a call's relative paths mean nothing elsewhere.
        digests: Of each file that can run code or redirect requests, as it was when given.
    """

    model: str | None = None
    system: Text | None = None
    tools: tuple[str, ...] = ()
    mcp: tuple[str, ...] = ()
    env_file: tuple[str, ...] = ()
    ask: tuple[str, ...] = ()
    hook: tuple[str, ...] = ()
    hosted: tuple[str, ...] = ()
    output_schema: Json | None = None
    max_tokens: int | None = None
    max_iterations: int | None = None
    deadline_seconds: float | None = None
    spend_tokens: int | None = None
    spend_usd: float | None = None
    folder: str | None = None
    digests: dict[str, str] = {}  # noqa: RUF012

    def updated(self, options: dict[str, Any]) -> Self:
        """This setup under new options. A file that it keeps must be as it was."""
        given = {name: value for name, value in options.items() if value not in (None, ())}
        for name in ("ask", "hook"):  # naming one more guard must not remove the others
            given[name] = tuple(dict.fromkeys([*getattr(self, name), *given.get(name, ())]))
        digests = {}
        for name in ("tools", "mcp", "env_file"):
            for path in given.get(name, getattr(self, name)):
                digests[path] = _digest(path)
                if name not in given and digests[path] != (self.digests.get(path) or None):
                    raise ConfigurationError(
                        f"{path} has changed or gone since this conversation used it. Name the "
                        f"files to use with --{name.replace('_', '-')}, or go on with --fresh."
                    )
        has_tools = self.tools or self.mcp
        folder = self.folder if has_tools else os.getcwd()
        return self.model_validate({**vars(self), **given, "digests": digests, "folder": folder})

    def open_agent(self, stack: ExitStack, store: Store | None) -> Agent:
        """Make the agent, which `stack` closes. This sets the process's variables and folder."""
        for path in self.env_file:
            os.environ.update(read_env(path))
        self._enter_folder()
        hosted = [discovery.load("hosted_tools", name)() for name in dict.fromkeys(self.hosted)]
        hooks = self._hooks()
        servers = [stack.enter_context(mcp.servers_of(path)) for path in dict.fromkeys(self.mcp)]
        agent = Agent.from_env(
            os.environ,
            [*self._tools(servers), *hosted],
            model=self.model,
            system=mcp.with_instructions(self.system, servers),
            hooks=hooks,
            store=store,
            spend_limit=SpendLimit(tokens=self.spend_tokens, usd=self.spend_usd),
            summary_options=SummaryOptions(timeline=True),
            **self.model_dump(include=_LIMITS, exclude_none=True),
        )
        stack.enter_context(agent)
        if self.spend_usd and not agent.client.reports_cost and "prices" not in hooks:
            raise _not_installed("--spend-usd", "prices")
        return agent

    def _tools(self, servers: list[Any]) -> list[AnyTool]:
        functions = [each for path in dict.fromkeys(self.tools) for each in read_tools(path)]
        functions += [each for opened in servers for each in opened.tools]
        tools = by_name(functions)
        for pattern in self.ask:
            if not (names := fnmatch.filter(tools, pattern.strip())):
                known = ", ".join(tools) or "none"
                raise ConfigurationError(f"--ask {pattern} matches no tool. They are: {known}.")
            tools |= {name: tool(tools[name], needs_approval=True) for name in names}
        return list(tools.values())

    def _enter_folder(self) -> None:
        if self.folder is None or self.folder == os.getcwd():
            return
        if not os.path.isdir(self.folder):
            raise ConfigurationError(
                f"This conversation's tools ran in {self.folder}, which is gone. To go on in "
                "this folder, give --fresh and its options again."
            )
        note(f"The tools run in {one_line(self.folder)}, as before.")
        os.chdir(self.folder)

    def _hooks(self) -> list[str]:
        names = [name.strip().lower() for name in self.hook]
        if self.spend_usd and any(entry.name == "prices" for entry in discovery.installed("hooks")):
            names.append("prices")
        if "logging" in names:
            logging.getLogger("agentloop").setLevel(logging.INFO)
        return list(dict.fromkeys(names))


def _digest(path: str) -> str:
    """A pipe, as from `<(...)`, can be read only once, so it has none."""
    return hashlib.sha256(Path(path).read_bytes()).hexdigest() if os.path.isfile(path) else ""


def _not_installed(option: str, extra: str) -> ConfigurationError:
    return ConfigurationError(
        f'{option} needs a plugin: in a checkout of agentloop, run pip install ".[{extra}]".'
    )
