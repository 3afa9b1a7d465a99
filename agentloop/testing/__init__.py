"""Test agents and providers with no model and no network."""

from agentloop.testing._fake import FakeClient, call
from agentloop.testing._modes import MODES, Mode
from agentloop.testing._recording import Recorder, Replay, real_calls
from agentloop.testing._recording_file import RecordingError
from agentloop.testing._server import Received, Reply, ScriptedServer, altered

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
