"""AG-UI 1.0, through its official types.

Each stream opens with a snapshot of the server's history, which replaces the client's.
"""

from agentloop_web.agui.history import history
from agentloop_web.agui.reading import AGUIPost

__all__ = ["AGUIPost", "history"]
