"""Keeps credentials out of reprs, messages and tracebacks."""

from collections.abc import Iterable


class Secret(str):
    """A credential. It is ordinary text, except that its repr hides it."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "Secret('***')"

    def bearer(self) -> "Secret":
        """The value of an Authorization header."""
        return Secret(f"Bearer {self}")


def scrub(text: str, secrets: Iterable[str]) -> str:
    """Replace each secret in `text`. Placeholders of a few letters are left alone."""
    for secret in secrets:
        if len(secret) >= 6:
            text = text.replace(secret, "***")
    return text


def forget_locals(error: BaseException) -> None:
    """Empty the finished frames behind an error, which held headers and bodies."""
    from traceback import clear_frames

    for link in chain_of(error):
        clear_frames(link.__traceback__)


def chain_of(error: BaseException | None) -> list[BaseException]:
    """An error, and then each one that led to it."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain
