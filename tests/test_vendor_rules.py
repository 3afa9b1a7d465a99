"""The checkers of vendors' rules refuse what those vendors refuse."""

import pytest
import vendor_rules as rules

TEXT = {"type": "string"}


def holding(field, name="a"):
    properties = {"properties": {name: field}, "required": [name]}
    return {"type": "object", **properties, "additionalProperties": False}


@pytest.mark.parametrize(
    ("check", "schema", "strict"),
    [
        (rules.check_claude, {**holding(TEXT), "anyOf": [{"required": ["a"]}]}, False),
        (rules.check_claude, holding(TEXT, "a\u00f1o"), False),
        (rules.check_claude, holding({"type": "float"}), False),
        (rules.check_claude, holding({"$ref": "#/$defs/gone"}), False),
        (rules.check_claude, holding({"type": "integer", "minimum": 1}), True),
        (rules.check_openai, holding({"type": "array"}), False),
        (rules.check_openai, {**holding(TEXT), "required": []}, True),
        (rules.check_openai, holding({**TEXT, "pattern": "(?!x)"}), True),
        (rules.check_openai, holding({"type": "object"}), True),
        (rules.check_gemini, holding(TEXT), False),
        (rules.check_gemini_json, holding({"const": "a"}), False),
        (rules.check_gemini_json, holding({"$ref": "#"}), False),
        (rules.check_kimi, holding({**TEXT, "anyOf": [{"const": "a"}]}), False),
    ],
)
def test_a_broken_rule_is_found(check, schema, strict):
    with pytest.raises(ValueError, match=r"\w"):
        check("name", schema, strict)
