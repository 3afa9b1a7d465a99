"""Test agents and providers with no model and no network."""

from agentloop.testing.fake import FakeClient, call
from agentloop.testing.modes import MODES, Mode
from agentloop.testing.recording import Recorder, Replay, real_calls
from agentloop.testing.recording_file import RecordingError
from agentloop.testing.server import Received, Reply, ScriptedServer, altered

__all__ = [
    "MODES",
    "FakeClient",
    "Mode",
    "Received",
    "Recorder",
    "RecordingError",
    "Replay",
    "Reply",
    "ScriptedServer",
    "altered",
    "call",
    "real_calls",
]
