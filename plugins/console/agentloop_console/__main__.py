"""Runs the command as `python -m agentloop_console`."""

from agentloop_console.cli import main

main(prog_name="agentloop")
