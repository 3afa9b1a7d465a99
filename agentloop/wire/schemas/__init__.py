"""Gives each target a form of a JSON Schema that it takes. A codec sets `Codec.schemas`.

The request that such a codec is handed already holds the target's form of each tool's parameters
and of the output schema. Where one is to be strict, the codec asks `Codec.strict_form` for that.
The arguments and typed answers in a reply are mapped back, so the loop checks them against the
original. What a form cannot say as a keyword, it says in a description.
"""

from agentloop.wire.schemas._rules import (
    PLAINEST,
    UNPORTABLE_REGEX,
    AllKeywordsBut,
    SchemaRules,
    StrictRules,
)
from agentloop.wire.schemas._strict import strict_schema

__all__ = [
    "PLAINEST",
    "UNPORTABLE_REGEX",
    "AllKeywordsBut",
    "SchemaRules",
    "StrictRules",
    "strict_schema",
]
