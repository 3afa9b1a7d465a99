"""The hooks that an object may implement, and how they are registered and called."""

from agentloop.hooks._dispatch import WATCHERS, Hooks, Registry, logged, register
from agentloop.hooks._specs import HookSpecs, hookimpl

__all__ = ["WATCHERS", "HookSpecs", "Hooks", "Registry", "hookimpl", "logged", "register"]
