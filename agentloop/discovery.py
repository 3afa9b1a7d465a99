"""Finds plugins through entry points. Only the entry that is asked for gets imported."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

from importlib_metadata import EntryPoint, entry_points

from agentloop.errors import ConfigurationError

Kind = Literal["providers", "hosted_tools", "hooks", "stores"]
Factory = TypeVar("Factory", bound=Callable[..., Any])

INSTALL_HINT = (
    "Each is a package of its own: repeat the pip install of agentloop with its extra in brackets, "
    'as in ".[NAME]" or ".[all]".'
)


class ProviderInfo(NamedTuple):
    """What a provider says about itself, through the `provider` decorator.

    Attributes:
        key: The variable that, once set, lets this provider be chosen without being named.
        required: The variables that it cannot work without.
        optional: The other variables that it reads.
        features: What it supports, in a word or two each.
    """

    summary: str
    key: str | None = None
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    features: tuple[str, ...] = ()


def provider(
    summary: str,
    *,
    key: str | None = None,
    required: tuple[str, ...] = (),
    optional: tuple[str, ...] = (),
    features: tuple[str, ...] = (),
) -> Callable[[Factory], Factory]:
    """Give a provider's factory a `ProviderInfo`, as its attribute `info`. This is optional."""

    def describe(factory: Factory) -> Factory:
        factory.info = ProviderInfo(summary, key, required, optional, features)  # type: ignore[attr-defined]
        return factory

    return describe


def installed(kind: Kind) -> list[EntryPoint]:
    """The entry points of one kind, by name. Nothing is imported."""
    return sorted(entry_points(group=f"agentloop.{kind}"), key=lambda entry: entry.name)


def distribution(entry: EntryPoint) -> str:
    """The name and version of the package that an entry point comes from."""
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value


def load(kind: Kind, name: str) -> Any:
    """Import one plugin, or raise `ConfigurationError` saying what to do."""
    entries = installed(kind)
    matches = [entry for entry in entries if entry.name.lower() == name.strip().lower()]
    noun = kind.removesuffix("s").replace("_", " ")
    if not matches:
        names = ", ".join(dict.fromkeys(entry.name for entry in entries)) or "none"
        form = 'To name a model, write "PROVIDER:MODEL". ' if kind == "providers" else ""
        raise ConfigurationError(
            f"No {noun} named {name!r} is installed (installed: {names}). {form}{INSTALL_HINT}"
        )
    if len(matches) > 1:
        owners = " and ".join(map(distribution, matches))
        raise ConfigurationError(f"{owners} both provide the {noun} {name!r}: uninstall one.")
    try:
        return matches[0].load()
    except Exception as error:
        raise ConfigurationError(
            f"The {noun} {name!r} from {distribution(matches[0])} failed to load: "
            f"{type(error).__name__}: {error}"
        ) from error
