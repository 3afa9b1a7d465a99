"""Writes reference/api.md from the source, which is parsed and not imported.

With --check it changes nothing, and fails if the page is out of date.
"""

import argparse
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference/api.md"
WIDTH = 100
INDENT = "    "

INTRODUCTION = """\
# API

The names on this page and in the guides are public, and anything else may change.
[What a plugin may rely on](../compatibility.md) says for how long. A class does not repeat the
methods of its bases. `tox -e api` writes this page from the source.
"""

# Every public module of the core, in the order of the page. A name that several of them export is
# described in the first.
TOPICS = {
    "Agents": ["agent", "run_streams", "config"],
    "Tools": ["tools", "scope", "decisions"],
    "Transcripts": ["transcript"],
    "Summaries": ["summary"],
    "Events": ["events"],
    "Errors": ["errors"],
    "Hooks": ["hooks", "compaction", "cache_watch", "eventlog"],
    "Clients": ["provider", "client", "retry", "fallback", "limiter"],
    "Stores": ["store", "store.database"],
    "The loop": ["loop", "waiting"],
    "For plugin authors": [
        "discovery",
        "record",
        "secret",
        "wire",
        "wire.http",
        "wire.http.sdk",
        "wire.media",
        "wire.schemas",
        "wire.text_calls",
        "wire.think_tags",
        "wire.truncation",
    ],
    "Testing": ["testing", "testing.conformance", "testing.pytest_plugin"],
}
# The other special methods do what Python says they do.
SHOWN_SPECIAL_METHODS = {"__init__", "__call__", "__enter__", "__aenter__", "__iter__", "__aiter__"}
SHOWN_DECORATORS = {
    "abstractmethod",
    "asynccontextmanager",
    "classmethod",
    "contextmanager",
    "dataclass",
    "staticmethod",
}


def public_modules(module: griffe.Module) -> Iterator[str]:
    """The modules below this one that have no underscore at the start of any part."""
    for name, member in module.members.items():
        if not member.is_alias and member.is_module and not name.startswith("_"):
            yield member.path
            yield from public_modules(member)


def exports(module: griffe.Module) -> list[griffe.Object]:
    """What `__all__` lists, or else what the module itself defines."""
    if module.exports is not None:
        found = [module.members[str(name)] for name in module.exports]
        targets = [each.final_target if each.is_alias else each for each in found]
        return sorted(targets, key=lambda each: (each.module.path, each.lineno or 0))
    own = [each for each in module.members.values() if not each.is_alias and not each.is_module]
    return [each for each in own if not each.name.startswith("_") and not is_plumbing(each)]


def is_plumbing(member: griffe.Object) -> bool:
    """Whether it is a type variable, a logger, or a constant that has no docstring."""
    if not member.is_attribute:
        return False
    is_helper = str(member.value).startswith(("TypeVar(", "ParamSpec(", "logging.getLogger("))
    return is_helper or (member.name.isupper() and not member.docstring)


def docstring(member: griffe.Object) -> list[str]:
    """Its docstring as lines of code."""
    return f'"""{member.docstring.value}"""'.split("\n") if member.docstring else []


def indented(lines: list[str]) -> list[str]:
    """One level deeper."""
    return [INDENT + line if line else "" for line in lines]


def decorators(member: griffe.Function | griffe.Class) -> list[str]:
    """Those that change how it is called."""
    written = [str(each.value) for each in member.decorators]
    return [f"@{each}" for each in written if each.partition("(")[0] in SHOWN_DECORATORS]


def parameters(function: griffe.Function) -> Iterator[str]:
    """Each parameter as it is written, and the markers between them."""
    kinds, previous = griffe.ParameterKind, None
    for each in function.parameters:
        if previous is kinds.positional_only and each.kind is not previous:
            yield "/"
        if each.kind is kinds.keyword_only and previous not in (each.kind, kinds.var_positional):
            yield "*"
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        annotation = f": {each.annotation}" if each.annotation else ""
        default = f" = {each.default}" if each.default and not stars else ""
        yield f"{stars}{each.name}{annotation}{default}"
        previous = each.kind
    if previous is kinds.positional_only:
        yield "/"


def function_lines(function: griffe.Function) -> list[str]:
    """Its signature, with as many parameters on a line as fit, and its docstring."""
    start = f"{'async ' if 'async' in function.labels else ''}def {function.name}("
    end = f") -> {function.returns}:" if function.returns else "):"
    listed = list(parameters(function))
    lines = [start + ", ".join(listed) + end]
    if len(lines[0]) > WIDTH:
        # A line may break between parameters, and not within one.
        unbreakable = ", ".join(each.replace(" ", "\0") for each in listed)
        rows = textwrap.wrap(unbreakable, WIDTH - 8, break_long_words=False, break_on_hyphens=False)
        lines = [start, *indented([row.replace("\0", " ") for row in rows]), end]
    if not function.docstring:
        lines[-1] += " ..."
    return [*decorators(function), *lines, *indented(docstring(function))]


def is_set_in_init(attribute: griffe.Attribute) -> bool:
    """Whether its value is an expression in `__init__`, and so no default."""
    init = attribute.parent.members.get("__init__")
    return bool(init and init.lineno and init.lineno <= attribute.lineno <= init.endlineno)


def attribute_lines(attribute: griffe.Attribute) -> list[str]:
    """A constant, a type alias, a field or a property."""
    line = attribute.name + (f": {attribute.annotation}" if attribute.annotation else "")
    if attribute.labels & {"property", "cached"}:
        line += "  # property"
    elif attribute.value is not None and not is_set_in_init(attribute):
        is_long_constant = attribute.name.isupper() and len(str(attribute.value)) > WIDTH // 2
        line += " = ..." if is_long_constant else f" = {attribute.value}"
    elif not attribute.annotation:
        line += ": ..."
    return [line, *docstring(attribute)]


def members_of(described: griffe.Class, public: set[str]) -> list[griffe.Object]:
    """Its fields and then its methods, inherited ones too, unless the page has them in a base."""
    on_page = [base for base in described.mro() if base.path in public]
    covered = {each.path: each for base in on_page for each in [base, *base.mro()]}
    known = {name for base in covered.values() for name in base.functions} - {"__init__"}
    members: dict[str, griffe.Object] = {}
    for owner in [*reversed(described.mro()), described]:
        for name, each in owner.members.items():
            if owner.path not in covered and name not in known and is_shown(each):
                is_bare_override = each.is_function and name in members and not each.docstring
                if name == "__init__" or not is_bare_override:
                    members[name] = each
    return sorted(members.values(), key=lambda each: not each.is_attribute)


def class_lines(described: griffe.Class, public: set[str]) -> list[str]:
    """The class and its members."""
    bases = ", ".join(str(base) for base in described.bases if not str(base).startswith("_"))
    head = f"class {described.name}({bases}):" if bases else f"class {described.name}:"
    body = docstring(described)
    body += [line for each in members_of(described, public) for line in lines_of(each, public)]
    return [*decorators(described), head, *indented(body or ["..."])]


def is_shown(member: griffe.Object) -> bool:
    """Whether a member of a class is for its users. A conformance suite's checks are not."""
    if member.name in SHOWN_SPECIAL_METHODS:
        # griffe makes up an `__init__`, on no line, for a dataclass. Its fields say the same.
        return bool(member.lineno)
    if member.is_alias or re.match("_|test_|pytest_|model_config|model_post_init", member.name):
        return False
    if member.is_attribute and not member.annotation and is_set_in_init(member):
        return f"{member.name}:" in "".join(docstring(member.parent))
    return True


def lines_of(member: griffe.Object, public: set[str]) -> list[str]:
    """Any object, as it would stand in a stub file."""
    if member.is_class:
        return class_lines(member, public)
    return function_lines(member) if member.is_function else attribute_lines(member)


def section(module: griffe.Module, homes: dict[str, str]) -> Iterator[str]:
    """The paragraphs about one module. `homes` has the module that describes each object."""
    yield f"### `{module.path}`"
    if module.docstring:
        yield module.docstring.value
    own = [each for each in exports(module) if homes[each.path] == module.path]
    others: dict[str, list[str]] = {}
    for each in exports(module):
        if homes[each.path] != module.path:
            others.setdefault(homes[each.path], []).append(f"`{each.name}`")
    if others:
        yield "\n".join(f"- From `{home}`: {', '.join(names)}" for home, names in others.items())
    if own:
        stubs = ["\n".join(lines_of(each, set(homes))) for each in own]
        yield "```pyi\n" + "\n\n".join(stubs) + "\n```"


def page() -> str:
    """The whole text."""
    plugins = sorted(path.parent for path in ROOT.glob("plugins/*/agentloop_*/__init__.py"))
    loader = griffe.GriffeLoader(
        search_paths=[ROOT, *(path.parent for path in plugins)], allow_inspection=False
    )
    core = loader.load("agentloop")
    topics = {title: [core[name] for name in names] for title, names in TOPICS.items()}
    listed = {module.path for modules in topics.values() for module in modules}
    if missing := set(public_modules(core)) - listed:
        sys.exit(f"Add {', '.join(sorted(missing))} to TOPICS in docs/generate_api.py.")
    packages = [loader.load(path.name) for path in plugins]
    topics["Plugins"] = [package for package in packages if package.exports]
    homes: dict[str, str] = {}
    for module in (module for modules in topics.values() for module in modules):
        for each in exports(module):
            homes.setdefault(each.path, module.path)
    links = [f"[{title}](#{title.lower().replace(' ', '-')})" for title in topics]
    paragraphs = [INTRODUCTION, "\n".join(f"- {link}" for link in links)]
    for title, modules in {"The top level": [core], **topics}.items():
        paragraphs.append(f"## {title}")
        paragraphs += [text for module in modules for text in section(module, homes)]
    return "\n\n".join(text.strip() for text in paragraphs) + "\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    if not parser.parse_args().check:
        PAGE.write_text(page(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page():
        sys.exit("docs/reference/api.md is out of date. Run: tox -e api")
