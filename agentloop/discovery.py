"""Finds plugins through entry points. Only the entry that is asked for gets imported.

A package names the versions of the core that it works with as entry points in the group
`agentloop.core`. A requirement cannot do that job, since pip would look for the core on a registry,
where the name is not ours.
"""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

from importlib_metadata import EntryPoint, entry_points, version

from agentloop.errors import ConfigurationError

Kind = Literal["providers", "hosted_tools", "hooks", "stores"]
Factory = TypeVar("Factory", bound=Callable[..., Any])

CORE = "agentloop-core"
INSTALL_HINT = (
    'Ours are extras: run pip install ".[NAME]" in a checkout, or '
    'pip install "agentloop-core[NAME] @ git+URL". No registry has them.'
)


class ProviderInfo(NamedTuple):
    """What a provider says about itself, through the `provider` decorator.

    Attributes:
        key: The variable that, once set, lets this provider be chosen without being named. Its
            name must start with the provider's, and end in KEY, TOKEN, SECRET or PASSWORD.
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


def full_name(entry: EntryPoint) -> str:
    """The name by which `load` finds this entry, whatever else is installed."""
    return f"{entry.name}@{_package(entry)}"


def _package(entry: EntryPoint) -> str:
    return _normalised(entry.dist.name if entry.dist else entry.module)


def _normalised(package: str) -> str:
    """As pip compares the names of packages."""
    return re.sub(r"[-_.]+", "-", package.strip()).lower()


def load(kind: Kind, name: str) -> Any:
    """Import one plugin, or raise `ConfigurationError` saying what to do.

    Where two packages offer one name, "NAME@PACKAGE" says which is meant.
    """
    entries = installed(kind)
    wanted, _, package = name.lower().partition("@")
    matches = [entry for entry in entries if entry.name.lower() == wanted.strip()]
    noun = kind.removesuffix("s").replace("_", " ")
    if not matches:
        names = ", ".join(dict.fromkeys(entry.name for entry in entries)) or "none"
        form = 'To name a model, write "PROVIDER:MODEL". ' if kind == "providers" else ""
        raise ConfigurationError(
            f"No {noun} named {name!r} is installed (installed: {names}). {form}{INSTALL_HINT}"
        )
    choices = " or ".join(f'"{full_name(entry)}"' for entry in matches)
    if package:
        matches = [entry for entry in matches if _package(entry) == _normalised(package)]
    if not matches:
        raise ConfigurationError(f"No {noun} named {name!r} is installed. Write {choices}.")
    if len(matches) > 1:
        owners = " and ".join(map(distribution, matches))
        raise ConfigurationError(
            f"{owners} both provide the {noun} {name!r}. Say which you mean: {choices}."
        )
    return _import(matches[0], noun)


def _import(entry: EntryPoint, noun: str) -> Any:
    plugin = f"The {noun} {entry.name!r} from {distribution(entry)}"
    declared = entry.dist.entry_points.select(group="agentloop.core").names if entry.dist else ()
    if declared and not any(_accepts(each, version(CORE)) for each in declared):
        raise ConfigurationError(
            f"{plugin} works with {CORE} {' or '.join(sorted(declared))}, but {version(CORE)} is "
            "installed. Install versions of the two that match."
        )
    try:
        return entry.load()
    except Exception as error:
        raise ConfigurationError(
            f"{plugin} failed to load: {type(error).__name__}: {error} ({_core_versions(entry)})"
        ) from error


def _accepts(declared: str, core: str) -> bool:
    """Both "0.2" and "0.2.1" accept the later versions of the series 0.2, and no others."""
    lowest, running = _release(declared), _release(core)
    return lowest[:2] == running[:2] and lowest <= running


def _release(text: str) -> list[int]:
    """The numbers that a version begins with."""
    found = re.match(r"\d+(\.\d+)*", text)
    return [int(number) for number in found[0].split(".")] if found else []


def _core_versions(entry: EntryPoint) -> str:
    """The running core, and any other that the package pins, as those written for 0.1.0 do."""
    requirements = (entry.dist.requires if entry.dist else None) or ()
    pins = {each.partition("==")[2] for each in requirements if each.startswith(f"{CORE}==")}
    others = [f", but written for {pin}" for pin in sorted(pins - {version(CORE)})]
    return f"on {CORE} {version(CORE)}{''.join(others)}"
