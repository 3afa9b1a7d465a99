"""Test agents and providers with no model and no network."""

from agentloop.testing.fake import FakeClient, call
from agentloop.testing.modes import MODES, Mode
from agentloop.testing.server import Received, Reply, ScriptedServer, altered

__all__ = ["MODES", "FakeClient", "Mode", "Received", "Reply", "ScriptedServer", "altered", "call"]
