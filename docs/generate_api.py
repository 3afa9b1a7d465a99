"""Writes reference/api.md from the source, which is parsed and not imported.

With --check it changes nothing, and fails if the page is out of date.
"""

import argparse
import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference/api.md"

INTRODUCTION = """\
# API

The names on this page are public, and anything else may change.
[What a plugin may rely on](../compatibility.md) says for how long. `tox -e api` writes the page
from the source.

| If you write | Read |
|---|---|
| A program | {for_users} |
| A provider, store or runtime | {for_authors} |

Import a name from the module that it stands under. A class does not repeat what its bases have.
One that shows fields and no arguments takes those fields as keywords.

## The top level

### `agentloop`

These names can be imported from here too: {top}.
"""

# Modules of the core, or single names in them, in the order of the page. A name is described in the
# first topic that has it.
FOR_USERS = {
    "Agents": ["agent", "loop.LoopOptions", "loop.SpendLimit", "run_streams", "config"],
    "Tools": ["tools.tool", "tools.Tool", "tools.ToolOptions", "scope", "decisions"],
    "Transcripts": ["transcript"],
    "Summaries": ["summary"],
    "Events": ["events"],
    "Errors": ["errors"],
    "Hooks": ["hooks.hookimpl", "hooks.HookSpecs", "compaction", "cache_watch", "eventlog"],
    "Model calls": ["provider", "retry.Retrying", "fallback", "limiter"],
    "Stores": [
        "store.open_store",
        "store.ConversationInfo",
        "store.ConversationNotFound",
        "store.database.DatabaseStore",
    ],
    "Testing": ["testing", "testing.pytest_plugin"],
}
# Each of these stands for its public submodules too.
FOR_AUTHORS = {
    "Writing a plugin": ["discovery", "record", "secret", "errors", "eventlog"],
    "Writing a provider": ["provider", "client", "retry", "wire"],
    "Writing a store": ["store", "transcript"],
    "Writing a runtime": ["loop", "waiting", "agent", "tools", "decisions", "hooks", "events"],
    "Conformance suites": ["testing.conformance"],
}
# Names and members that stand in the users' modules, and that only authors need.
AUTHORS_ONLY = re.compile(
    r"""Agent\.begin_run | check_decisions | describe | check_types | Blocked\.of
    | Tool\.(delegates|sub_agent|hands_to|deps_parameter|needs_deps|resumable|handoff|is_async)
    | Tool\.(check|output_of|check_deps)
    | Transcript\.(identity|accepted|offer|started_calls|call_states|budget_start|take_in|tools_run)
    | Transcript\.(open_calls|closing_results|closing_entries|version_1_pauses|working_copy)
    | Turn\.(without_stale_origin|intact_origin) | Origin | checksum | media_class
    | ToolStart | CallState | Identity | Offer | Handoff | BudgetStart | Note | Queued | Retraction
    | SubAgentEntry | Entry | TaggedEntry | entry_kind | load_entry | missing_entries
    | FORMAT_VERSION | OUTCOME_UNKNOWN | DENIED | NEVER_RAN
    | AttemptStarted | UsageReported | Step | ShownDeltas
    | Content | Disclosure | last_attempt
    | sum_reported | HostedItem | Declaration | TOOL_SEARCH | supported_hosted_tools
    | \w+Codec | MaxTokensFallback | find_endpoint | Quirks""",
    re.VERBOSE,
)
NOT_FOR_CALLERS = re.compile("_|test_|pytest_|model_config|model_post_init")
PLAIN_BASES = re.compile(r"_|Generic|ABC|Record$")
FUNCTION_KINDS = ["abstractmethod", "classmethod", "contextmanager", "asynccontextmanager", "async"]
CONTEXT_MANAGERS = {"__enter__": "`with`", "__aenter__": "`async with`"}


class Plain(ast.NodeTransformer):
    """Takes out of an expression what only pydantic and type checkers need."""

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        """`Annotated[int, ...]` is `int`, and `**options: Unpack[X]` is `**options: X`."""
        if ast.unparse(node.value) == "Annotated":
            return self.visit(node.slice.elts[0])
        if ast.unparse(node.value) == "Unpack":
            return node.slice
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """A field is its default, or `...` if it has none."""
        if ast.unparse(node.func) not in ("Field", "field"):
            return node
        given = {each.arg: each.value for each in node.keywords}
        if factory := given.get("default_factory"):
            made = ast.unparse(factory)
            return ast.parse({"dict": "{}", "list": "[]"}.get(made, f"{made}()"), mode="eval").body
        return given.get("default", ast.Constant(...))


def plain(expression: object) -> str:
    """An annotation or a value, as a caller needs it."""
    return ast.unparse(Plain().visit(ast.parse(str(expression), mode="eval")))


def declaration(name: str, annotation: object, default: object = None) -> str:
    """`name: type = default`, without the parts that are missing."""
    text = f"{name}: {plain(annotation)}" if annotation else name
    return f"{text} = {plain(default)}" if default and plain(default) != "..." else text


def public_modules(module: griffe.Module) -> Iterator[griffe.Module]:
    """This module, and those below it that have no underscore at the start of any part."""
    yield module
    for name, member in sorted(module.members.items()):
        if not member.is_alias and member.is_module and not name.startswith("_"):
            yield from public_modules(member)


def exports(module: griffe.Module) -> list[griffe.Object]:
    """What `__all__` lists, or else what the module itself defines."""
    if module.exports is not None:
        found = [module.members[str(name)] for name in module.exports]
        targets = [each.final_target if each.is_alias else each for each in found]
        return sorted(targets, key=lambda each: (each.module.path, each.lineno or 0))
    own = [each for each in module.members.values() if not each.is_alias and not each.is_module]
    return [each for each in own if not NOT_FOR_CALLERS.match(each.name) and not is_plumbing(each)]


def is_plumbing(member: griffe.Object) -> bool:
    """Whether it is a type variable, a logger, or a constant that has no docstring."""
    if not member.is_attribute:
        return False
    is_helper = str(member.value).startswith(("TypeVar(", "ParamSpec(", "logging.getLogger("))
    return is_helper or (member.name.isupper() and not member.docstring)


def read_docstring(member: griffe.Object) -> tuple[str, dict[str, str]]:
    """Its prose on one line, and what it says of each argument or attribute."""
    prose, notes = [], {}
    for section in member.docstring.parse("google", warnings=False) if member.docstring else []:
        if section.kind == "text":
            prose.append(section.value)
        elif section.kind == "raises":
            prose += [f"Raises `{each.annotation}`: {each.description}" for each in section.value]
        elif section.kind in ("returns", "yields"):
            prose += [section.kind.title() + ":", *(each.description for each in section.value)]
        elif section.kind in ("parameters", "attributes"):
            notes |= {each.name: " ".join(each.description.split()) for each in section.value}
        else:
            prose.append(f"{section.title}: {section.value.contents}")
    return " ".join(" ".join(prose).split()), notes


def parameters(function: griffe.Function) -> Iterator[str]:
    """Each parameter that a caller gives, and the markers between them."""
    kinds, previous = griffe.ParameterKind, None
    for each in function.parameters:
        if each.name in ("self", "cls"):
            continue
        if previous is kinds.positional_only and each.kind is not previous:
            yield "/"
        if each.kind is kinds.keyword_only and previous not in (each.kind, kinds.var_positional):
            yield "*"
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        yield declaration(stars + each.name, each.annotation, None if stars else each.default)
        previous = each.kind


def item(head: str, prose: str = "", below: list[str] | None = None) -> list[str]:
    """A list item, with the items below it."""
    return [f"- {head} {prose}".rstrip(), *(f"    {line}" for line in below or [])]


def note_items(notes: dict[str, str]) -> list[str]:
    """An item for each argument or attribute that a docstring describes."""
    return [line for name, text in notes.items() for line in item(f"`{name}`:", text)]


def function_item(function: griffe.Function) -> list[str]:
    """Its signature and what it does."""
    prose, notes = read_docstring(function)
    labels = function.labels | {str(each.value) for each in function.decorators}
    kinds = [kind for kind in FUNCTION_KINDS if kind in labels]
    returns = f" -> {plain(function.returns)}" if str(function.returns) != "None" else ""
    head = f"**{function.name}**`({', '.join(parameters(function))}){returns}`"
    return item(" ".join([*kinds, head]).replace("__", r"\_\_"), prose, note_items(notes))


def is_set_in_init(attribute: griffe.Attribute) -> bool:
    """Whether its value is an expression in `__init__`, and so no default."""
    init = attribute.parent.members.get("__init__")
    return bool(init and init.lineno and init.lineno <= attribute.lineno <= init.endlineno)


def attribute_head(attribute: griffe.Attribute) -> str:
    """A constant, a type alias, a field or a property."""
    is_constant = attribute.name.isupper() and attribute.parent.is_module
    default = None if is_constant or is_set_in_init(attribute) else attribute.value
    return f"`{declaration(attribute.name, attribute.annotation, default)}`"


def is_shown(member: griffe.Object) -> bool:
    """Whether a member of a class is for its users. Checks and implementations of hooks are not."""
    if member.name in ("__init__", "__call__", *CONTEXT_MANAGERS):
        # griffe makes up an `__init__`, on no line, for a dataclass. Its fields say the same.
        return bool(member.lineno)
    if member.is_alias or NOT_FOR_CALLERS.match(member.name):
        return False
    if member.is_function:
        return not any(str(each.value).startswith("hookimpl") for each in member.decorators)
    return not (member.is_attribute and is_set_in_init(member) and not member.annotation)


def members_of(described: griffe.Class, public: set[str]) -> dict[str, griffe.Object]:
    """Its members, inherited ones too, unless the page has them in a base."""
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
    return members


def member_items(members: dict[str, griffe.Object], notes: dict[str, str]) -> list[str]:
    """The fields that need no words on one line, and then every other member on its own."""
    bare, described, methods = [], [], []
    for name, each in members.items():
        if each.is_function:
            methods += function_item(each)
        elif prose := notes.get(name) or read_docstring(each)[0]:
            described += item(attribute_head(each), prose)
        else:
            bare.append(attribute_head(each))
    arguments = note_items({name: text for name, text in notes.items() if name not in members})
    return [*arguments, *(item(", ".join(bare)) if bare else []), *described, *methods]


def class_item(described: griffe.Class, members: dict[str, griffe.Object]) -> list[str]:
    """How it is made and what it is for, and then its members."""
    prose, notes = read_docstring(described)
    head = f"class **{described.name}**"
    if init := members.pop("__init__", None):
        head += f"`({', '.join(parameters(init))})`"
    bases = [str(base) for base in described.bases if not PLAIN_BASES.match(str(base))]
    if bases:
        head += f" (extends `{', '.join(bases)}`)"
    if blocks := [text for name, text in CONTEXT_MANAGERS.items() if members.pop(name, None)]:
        prose += f" It works in {' and '.join(blocks)}."
    notes = {
        name: text
        for name, text in notes.items()
        if not AUTHORS_ONLY.fullmatch(f"{described.name}.{name}")
    }
    return item(f"{head}:", prose, member_items(members, notes))


class Page:
    """Describes each public object, and each member of a class, once."""

    def __init__(self, modules: list[griffe.Module]) -> None:
        self.public = {each.path for module in modules for each in exports(module)}
        self.homes: dict[str, str] = {}
        # By class, the members that its description for users left out.
        self.held_back: dict[str, dict[str, griffe.Object]] = {}
        self.introduced: set[str] = set()

    def topic(self, title: str, contents: list[griffe.Object], for_users: bool) -> Iterator[str]:
        """The paragraphs about some modules, or about single names in them."""
        yield f"## {title}"
        sections: dict[griffe.Module, list[str]] = {}
        for each in contents:
            module = each if each.is_module else each.parent
            wanted = (
                exports(each) if each.is_module else [each.final_target if each.is_alias else each]
            )
            lines = sections.setdefault(module, [])
            lines += [line for one in wanted for line in self.describe(one, module, for_users)]
        for module, lines in sections.items():
            if lines or module.path not in self.introduced:
                yield f"### `{module.path}`"
                if module in contents and module.path not in self.introduced and module.docstring:
                    self.introduced.add(module.path)
                    yield module.docstring.value.partition("\n\n")[0]
                yield "\n".join(lines)

    def describe(self, each: griffe.Object, module: griffe.Module, for_users: bool) -> list[str]:
        """The lines about an object that the page does not have yet."""
        if for_users and AUTHORS_ONLY.fullmatch(each.name):
            return []
        if rest := self.held_back.pop(each.path, None):
            notes = {name: text for name, text in read_docstring(each)[1].items() if name in rest}
            return item(f"class **{each.name}**", "also has:", member_items(rest, notes))
        if home := self.homes.get(each.path):
            is_news = home != module.path and module.path not in self.introduced
            return item(f"`{each.name}`", f"is that of `{home}`.") if is_news else []
        self.homes[each.path] = module.path
        if each.is_function:
            return function_item(each)
        if each.is_attribute:
            return item(attribute_head(each), read_docstring(each)[0])
        members = members_of(each, self.public)
        later = [name for name in members if AUTHORS_ONLY.fullmatch(f"{each.name}.{name}")]
        self.held_back[each.path] = {name: members.pop(name) for name in later}
        return class_item(each, members)


def links(titles: list[str]) -> str:
    """Links to topics on the page."""
    return ", ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in titles)


def text() -> str:
    """The whole page."""
    folders = sorted(path.parent for path in ROOT.glob("plugins/*/agentloop_*/__init__.py"))
    loader = griffe.GriffeLoader(
        search_paths=[ROOT, *(path.parent for path in folders)], allow_inspection=False
    )
    core = loader.load("agentloop")
    plugins = [
        package for package in (loader.load(each.name) for each in folders) if package.exports
    ]
    users = {title: [core[name] for name in names] for title, names in FOR_USERS.items()}
    users["Plugins"] = plugins
    authors = {
        title: [module for name in names for module in public_modules(core[name])]
        for title, names in FOR_AUTHORS.items()
    }
    authors["Writing a provider"] += plugins
    listed = {each.path for contents in (users | authors).values() for each in contents}
    if missing := {module.path for module in public_modules(core)} - listed - {core.path}:
        sys.exit(f"Add {', '.join(sorted(missing))} to a topic in docs/generate_api.py.")
    top = ", ".join(f"`{name}`" for name in sorted(map(str, core.exports)))
    paragraphs = [
        INTRODUCTION.format(for_users=links([*users]), for_authors=links([*authors]), top=top)
    ]
    page = Page([*public_modules(core), *plugins])
    for title, contents in (users | authors).items():
        paragraphs += page.topic(title, contents, for_users=title in users)
    if missing := page.public - page.homes.keys():
        sys.exit(f"Add the modules of {', '.join(sorted(missing))} to FOR_AUTHORS.")
    return "\n\n".join(each.strip() for each in paragraphs if each) + "\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    if not parser.parse_args().check:
        PAGE.write_text(text(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != text():
        sys.exit("docs/reference/api.md is out of date. Run: tox -e api")
