"""Keeps credentials out of reprs, messages and tracebacks."""

from collections.abc import Iterable, Iterator, Mapping
from traceback import clear_frames
from urllib.parse import quote

_CREDENTIAL_NAMES = ("key", "token", "secret", "password", "auth", "authorization", "cookie")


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
    for secret in sorted(secrets, key=len, reverse=True):  # one may be part of another
        if len(secret) >= 6:
            # Also as a URL, or JSON that is shown as text, would spell it.
            for form in (secret, quote(secret, "", errors="replace"), secret.replace("/", "\\/")):
                text = text.replace(form, "***")
    return text


def credentials_in(value: object, name: str = "") -> Iterator[Secret]:
    """The values, in headers, variables or JSON, whose names say that they are credentials."""
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from credentials_in(child, str(key))
    elif isinstance(value, list | tuple):
        for child in value:
            yield from credentials_in(child, name)
    elif isinstance(value, str) and name.lower().endswith(_CREDENTIAL_NAMES):
        yield from map(Secret, value.split()[-1:])  # without a scheme, such as Bearer


def forget_locals(error: BaseException) -> None:
    """Empty the finished frames behind an error, which held headers and bodies."""
    for link in chain_of(error):
        clear_frames(link.__traceback__)


def chain_of(error: BaseException | None) -> list[BaseException]:
    """An error, and then each one that led to it."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain
