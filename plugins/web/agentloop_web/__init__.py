"""An agent as an ASGI app, for the Vercel AI SDK's and AG-UI's chat clients."""

from agentloop_web.app import ChatApp
from agentloop_web.chats import User

__all__ = ["ChatApp", "User"]
