"""The provider `local`: a model inside this process."""

from agentloop_local.client import local
from agentloop_local.files import model_file

__all__ = ["local", "model_file"]
