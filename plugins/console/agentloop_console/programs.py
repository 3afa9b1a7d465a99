"""Loads a program's own `Agent`, named as MODULE:NAME or FILE.py:NAME."""

import os
import sys
from contextlib import AbstractContextManager, ExitStack
from importlib import import_module
from operator import attrgetter
from pathlib import Path

from agentloop import Agent
from agentloop.errors import ConfigurationError
from agentloop_console.inputs import loading


def agent_file(reference: str, folder: str) -> str | None:
    """The file in `folder` that defines the agent. None if its module is an installed one."""
    module, _ = _split(reference)
    if module.endswith(".py"):
        return os.path.abspath(Path(folder, module))
    stem = Path(folder, *module.split("."))
    files = (stem / "__init__.py", stem.with_name(f"{stem.name}.py"))
    return next((str(file) for file in files if file.is_file()), None)


def open_agent(stack: ExitStack, reference: str, folder: str) -> Agent:
    """Import the agent as a program in `folder` would. `stack` closes it.

    A function is called to make the agent. If it is a context manager, it is entered, so that it
    can keep open what the agent needs, such as MCP servers.
    """
    module_name, name = _split(reference)
    file = agent_file(reference, folder)
    if file and module_name.endswith(".py"):
        folder, module_name = os.path.dirname(file), Path(file).stem
    sys.path.insert(0, folder)
    with loading(reference, file):
        module = import_module(module_name)
    if file and os.path.realpath(getattr(module, "__file__", None) or "") != os.path.realpath(file):
        raise ConfigurationError(f"Another module is named {module_name!r}: rename {file}.")
    try:
        agent = attrgetter(name)(module)
    except AttributeError:
        found = [key for key, value in vars(module).items() if isinstance(value, Agent)]
        raise ConfigurationError(
            f"{module_name} has no {name!r}. Its agents are: {', '.join(found) or 'none'}."
        ) from None
    if callable(agent):
        with loading(reference, file):
            agent = agent()
            if isinstance(agent, AbstractContextManager) and not isinstance(agent, Agent):
                agent = stack.enter_context(agent)
    if not isinstance(agent, Agent):
        raise ConfigurationError(
            f"{reference} must be an Agent, a sync function that returns one, or a "
            f"@contextmanager that yields one: got {type(agent).__name__}."
        )
    return stack.enter_context(agent)


def _split(reference: str) -> tuple[str, str]:
    module, _, name = reference.rpartition(":")
    is_module = module.endswith(".py") or all(part.isidentifier() for part in module.split("."))
    if not (is_module and name):
        raise ConfigurationError(
            f"--agent takes MODULE:NAME or FILE.py:NAME, such as app:agent, not {reference!r}."
        )
    return module, name
