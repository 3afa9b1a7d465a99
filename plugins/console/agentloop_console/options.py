"""The options that make an agent, and how a resumed conversation gets them back."""

import hashlib
import logging
import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from agentloop import Agent, Settings, SpendLimit, build_client, discovery
from agentloop.client import Client
from agentloop.errors import ConfigurationError
from agentloop.hooks import register
from agentloop.record import Json, Record, Text
from agentloop.store import Store
from agentloop_console import mcp, programs
from agentloop_console.asking import AskFirst, AskFirstInProgram
from agentloop_console.failures import plugin_missing
from agentloop_console.figures import has_prices
from agentloop_console.inputs import load_env_files, read_tools
from agentloop_console.terminal import note, one_line

_LIMITS = {"max_tokens", "max_iterations", "deadline_seconds"}


class AgentOptions(Record):
    """What was given on the command line. It holds the paths of files, and never their secrets.

    Attributes:
        agent_folder: Where `agent` was named, and is imported from.
        folder: Where the tools run, since a call's relative paths mean nothing elsewhere.
        digests: Of each file that can run code or redirect requests, as it was when given.
    """

    agent: str | None = None
    agent_folder: str = ""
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
        """These options under new ones. A file that they keep must be as it was."""
        given = {name: value for name, value in options.items() if value not in (None, ())}
        for name in ("ask", "hook"):  # naming one more guard must not remove the others
            given[name] = tuple(dict.fromkeys([*getattr(self, name), *given.get(name, ())]))
        if "agent" in given:
            given["agent_folder"] = os.getcwd()
        has_tools = self.tools or self.mcp or self.agent
        given["folder"] = self.folder if has_tools else os.getcwd()
        merged, digests = self.model_validate(vars(self) | given), {}
        for name, paths in merged._files().items():
            for path in paths:
                digests[path] = _digest(path)
                if name not in given and digests[path] != (self.digests.get(path) or None):
                    raise ConfigurationError(
                        f"{path} has changed or gone since this conversation used it. Name the "
                        f"files to use with --{name.replace('_', '-')}, or go on with --fresh."
                    )
        return merged.model_copy(update={"digests": digests})

    def open_agent(self, stack: ExitStack, store: Store | None) -> tuple[Agent, list[Any]]:
        """Make the agent, and the `MCPServers` of each --mcp, all of which `stack` closes.

        This also sets the process's variables and its working folder.
        """
        load_env_files(self.env_file)
        self._enter_folder()
        configs = () if self.agent else dict.fromkeys(self.mcp)
        servers = [stack.enter_context(mcp.servers_of(path)) for path in configs]
        if self.agent:
            agent = self._program_agent(stack, self.agent)
            asking: object = AskFirstInProgram(self.ask)
        else:
            agent = self._new_agent(stack, servers)
            asking = AskFirst(self.ask, agent, servers)
        hooks = [*self._hook_names(), *([asking] if self.ask else [])]
        has_costs = agent.client.reports_cost or "prices" in hooks or "estimate_cost" in agent.hooks
        if self.spend_usd and not has_costs:
            raise plugin_missing("--spend-usd", "prices")
        agent = agent.replace(
            hooks=register(hooks, agent.hooks),
            store=store,
            spend_limit=self._spend_limit(agent.spend_limit),
            summary_options=agent.summary_options.model_copy(update={"timeline": True}),
            **self.model_dump(include=_LIMITS, exclude_none=True),
        )
        return agent, servers

    def _new_agent(self, stack: ExitStack, servers: list[Any]) -> Agent:
        hosted = [discovery.load("hosted_tools", name)() for name in dict.fromkeys(self.hosted)]
        tools = [each for path in dict.fromkeys(self.tools) for each in read_tools(path)]
        system = mcp.with_instructions(self.system, servers)
        client = open_client(stack, self.model)
        return stack.enter_context(Agent([*tools, *servers, *hosted], client=client, system=system))

    def _program_agent(self, stack: ExitStack, reference: str) -> Agent:
        if self.tools or self.mcp or self.hosted:
            raise ConfigurationError(
                "An agent brings its own tools, so --agent cannot go with --tools, --mcp or "
                "--hosted. To drop the saved ones, give --fresh."
            )
        agent = programs.open_agent(stack, reference, self.agent_folder)
        changes: dict[str, Any] = {} if self.system is None else {"system": self.system}
        if self.model:
            changes["client"] = open_client(stack, self.model)
        return stack.enter_context(agent.replace(**changes))

    def _files(self) -> dict[str, Iterable[str]]:
        """The files that each option names."""
        program = programs.agent_file(self.agent, self.agent_folder) if self.agent else None
        files = {name: getattr(self, name) for name in ("tools", "mcp", "env_file")}
        return files | {"agent": [program] if program else []}

    def _spend_limit(self, own: SpendLimit | None) -> SpendLimit:
        given = {"tokens": self.spend_tokens, "usd": self.spend_usd}
        changes = {name: value for name, value in given.items() if value}
        return (own or SpendLimit()).model_copy(update=changes)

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

    def _hook_names(self) -> list[str]:
        names = [name.strip().lower() for name in self.hook]
        if self.spend_usd and has_prices():
            names.append("prices")
        if "logging" in names:
            logging.getLogger("agentloop").setLevel(logging.INFO)
        return list(dict.fromkeys(names))


def open_client(stack: ExitStack, model: str | None) -> Client:
    """The client for "PROVIDER[:MODEL]", or else the environment's, which `stack` closes."""
    return stack.enter_context(build_client(Settings.from_env(os.environ, model=model)))


def _digest(path: str) -> str:
    """A pipe, as from `<(...)`, can be read only once, so it has none."""
    return hashlib.sha256(Path(path).read_bytes()).hexdigest() if os.path.isfile(path) else ""
