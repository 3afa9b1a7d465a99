"""Google's own tools: how each is declared, and what a reply shows of its use.

Newer models put each call among the parts. Older ones say only in the candidate's metadata what
they searched for and read. The sources are in the metadata either way.
"""

from collections.abc import Sequence

from agentloop.errors import ConfigurationError
from agentloop.provider import HostedTool
from agentloop.transcript import HostedToolPart, Part, Source
from agentloop.wire import Json

_FIELDS = {
    "web_search": "googleSearch",
    "web_fetch": "urlContext",
    "code_execution": "codeExecution",
}
KINDS = frozenset(_FIELDS)

_KIND_OF_TYPE = {
    "GOOGLE_SEARCH_WEB": "web_search",
    "GOOGLE_SEARCH_IMAGE": "web_search",
    "URL_CONTEXT": "web_fetch",
}
_KIND_OF_CHUNK = {
    "web": "web_search",
    "image": "web_search",
    "retrievedContext": "file_search",
    "maps": "google_maps",
}


def declaration(tool: HostedTool, vertex: bool) -> Json:
    """The entry of `tools` for a hosted tool."""
    options, fields = dict(tool.options), {}
    if vertex and tool.kind == "web_search" and "blocked_domains" in options:
        fields["excludeDomains"] = options.pop("blocked_domains")
    if options:
        raise ConfigurationError(
            f"Gemini's {tool.kind} has no option {' or '.join(options)}: leave that out."
        )
    return {_FIELDS[tool.kind]: fields}


def call_in(part: Json) -> HostedToolPart | None:
    """The hosted call that a part of a reply makes, if it makes one."""
    if (code := part.get("executableCode")) is not None:
        arguments = {"code": code.get("code", "")}
        return HostedToolPart(kind="code_execution", id=code.get("id", ""), arguments=arguments)
    if (call := part.get("toolCall")) is None:
        return None
    label, arguments = call.get("toolType", "unknown"), dict(call.get("args") or {})
    if queries := arguments.pop("queries", None):
        arguments["query"] = _as_one(queries)
    kind = _KIND_OF_TYPE.get(label, label.lower())
    return HostedToolPart(kind=kind, id=call.get("id", ""), arguments=arguments)


def add_code_result(content: list[Part], result: Json) -> None:
    """Put what code printed into the latest call with the result's id."""
    outcome = result.get("outcome", "OUTCOME_OK")
    failed = outcome != "OUTCOME_OK"
    fields = {"output": result.get("output") or (outcome if failed else ""), "is_error": failed}
    for place in reversed(range(len(content))):
        part = content[place]
        if part.type == "hosted_tool" and part.kind == "code_execution":
            if part.id == result.get("id", part.id) and not part.output:
                content[place] = HostedToolPart(**vars(part) | fields)
                return
    content.append(HostedToolPart(kind="code_execution", id=result.get("id", ""), **fields))


def source_of(chunk: Json) -> tuple[str, Source]:
    """The kind of tool that found a grounding chunk, and where the chunk is from."""
    name = next((name for name in _KIND_OF_CHUNK if name in chunk), "web")
    found = chunk.get(name) or {}
    url = found.get("uri") or found.get("sourceUri")
    title = found.get("title") or found.get("documentName") or found.get("fileSearchStore")
    return _KIND_OF_CHUNK[name], Source(url=url, title=title)


def queries_in(candidate: Json) -> list[str]:
    """Each search that was run, once."""
    grounding = candidate.get("groundingMetadata") or {}
    lists = [grounding.get(name) or () for name in ("webSearchQueries", "imageSearchQueries")]
    return list(dict.fromkeys(query for queries in lists for query in queries if query))


def with_metadata(content: list[Part], candidate: Json) -> list[Part]:
    """The content with its hosted calls completed, and those added that no part shows."""
    found: dict[str, list[Source]] = {}
    for chunk in (candidate.get("groundingMetadata") or {}).get("groundingChunks", ()):
        kind, source = source_of(chunk)
        found.setdefault(kind, []).append(source)
    titles = {source.url: source.title for source in found.get("web_search", ())}
    pages = (candidate.get("urlContextMetadata") or {}).get("urlMetadata", ())
    added = [_fetch(page, titles) for page in pages]
    content = [part for part in content if not (added and _is_call(part, "web_fetch"))]
    if queries := queries_in(candidate):
        found.setdefault("web_search", [])
    elif added:
        found.pop("web_search", None)  # these chunks are the pages that were read
    for kind, sources in found.items():
        unique = tuple({(each.url, each.title): each for each in sources}.values())
        if places := [place for place, part in enumerate(content) if _is_call(part, kind)]:
            content[places[-1]] = content[places[-1]].model_copy(update={"sources": unique})
        else:
            arguments = {"query": _as_one(queries)} if queries and kind == "web_search" else {}
            added.append(HostedToolPart(kind=kind, arguments=arguments, sources=unique))
    start = next((n for n, part in enumerate(content) if part.type != "thinking"), len(content))
    return [*content[:start], *added, *content[start:]]


def _fetch(page: Json, titles: dict[str | None, str | None]) -> HostedToolPart:
    url, status = page.get("retrievedUrl"), page.get("urlRetrievalStatus", "SUCCESS")
    if not status.endswith("SUCCESS"):
        return HostedToolPart(
            kind="web_fetch", arguments={"url": url}, output=status, is_error=True
        )
    source = Source(url=url, title=titles.get(url))
    return HostedToolPart(kind="web_fetch", arguments={"url": url}, sources=(source,))


def _is_call(part: Part, kind: str) -> bool:
    return part.type == "hosted_tool" and part.kind == kind


def _as_one(queries: Sequence[str]) -> str:
    return "; ".join(filter(None, queries))
