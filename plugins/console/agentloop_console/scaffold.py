"""The `new-provider` command: copies `template/`, with a new name in place of "acme"."""

import re
from importlib.metadata import distributions, version
from pathlib import Path

from agentloop import discovery
from agentloop.errors import ConfigurationError
from agentloop_console.terminal import say

TEMPLATE = Path(__file__).with_name("template")


def new_provider(*, name: str) -> None:
    """Write the package."""
    name = name.strip().lower().replace("_", "-").removeprefix("agentloop-")
    folder = Path(f"agentloop-{name}")
    _check(name, folder)
    snake = name.replace("-", "_")
    words = {
        "agentloop_acme": f"agentloop_{snake}",
        "acme": name,
        "Acme": name.title().replace("-", ""),
        "ACME": snake.upper(),
        "CORE_VERSION": version("agentloop-core"),
    }

    def renamed(text: str) -> str:
        return re.sub("|".join(words), lambda found: words[found[0]], text)

    for source in TEMPLATE.rglob("*"):
        path = source.relative_to(TEMPLATE)
        if source.is_file() and not any(part.startswith((".", "__pyc")) for part in path.parts):
            # The suffix hides a file from the tools that look through our own project.
            target = folder / renamed(str(path)).removesuffix(".in")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(renamed(source.read_text("utf-8")), "utf-8")
    say(f'Wrote {folder}/. Next:\n\n  cd {folder}\n  pip install -e ".[test]"\n  pytest')


def _check(name: str, folder: Path) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name) or len(name) > 30:
        raise ConfigurationError(
            f"{name!r} cannot name a provider: start with a letter, and use at most 30 ASCII "
            "letters, digits and hyphens."
        )
    if folder.exists():
        raise ConfigurationError(f"{folder} exists already: move it, or choose another name.")
    providers = [entry.name.lower() for entry in discovery.installed("providers")]
    if name in providers or any(distributions(name=folder.name)):
        raise ConfigurationError(f"An installed package uses the name {name}: choose another.")
