"""What every stored or exchanged value shares: it is frozen, and it can be written as UTF-8."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict

Json = dict[str, Any]


class Record(BaseModel):
    """A frozen model that refuses unknown fields. Its validator is built on first use."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True
    )


def well_formed(text: str) -> str:
    """Spell out lone surrogates, which file names can hold and UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def is_unset(value: object) -> bool:
    """For `exclude_if`: a field that few records use is written only by those."""
    return not value


Text = Annotated[str, AfterValidator(well_formed)]
