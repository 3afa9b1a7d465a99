"""Functions as tools, the results that the model sees, and typed output."""

from agentloop.tools._output import (
    CORRECTION,
    OutputSpec,
    output_spec,
    saved_output_spec,
    schema_in_prompt,
)
from agentloop.tools._results import result_of, result_of_error
from agentloop.tools._search import best_matches, search_tool
from agentloop.tools._tool import AnyTool, CheckedCall, Tool, ToolOptions, by_name, tool

__all__ = [
    "CORRECTION",
    "AnyTool",
    "CheckedCall",
    "OutputSpec",
    "Tool",
    "ToolOptions",
    "best_matches",
    "by_name",
    "output_spec",
    "result_of",
    "result_of_error",
    "saved_output_spec",
    "schema_in_prompt",
    "search_tool",
    "tool",
]
