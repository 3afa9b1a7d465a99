"""The `agentloop` command. It has no Python API."""
