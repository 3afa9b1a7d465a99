"""What stays the same through a run, and through every run of one agent."""

from collections.abc import Mapping
from typing import NamedTuple

from agentloop.provider import ModelRequest
from agentloop.summary import SummaryOptions
from agentloop.tools import AnyTool


class Plan(NamedTuple):
    """The tools by name, the request without its messages, and what to report."""

    tools: Mapping[str, AnyTool]
    template: ModelRequest
    summary_options: SummaryOptions
