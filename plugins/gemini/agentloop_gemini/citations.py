"""Ties a reply's sources to the text that they support.

Gemini counts offsets in bytes, from the start of a part, and a stream has no parts to count from.
So a span is trusted only if it holds the words that come with it, and else those are searched for.
"""

from collections.abc import Iterator

from agentloop.transcript import Citation, Part, Source
from agentloop.wire import Json
from agentloop_gemini.hosted import source_of


def with_citations(content: list[Part], candidate: Json) -> list[Part]:
    """The content, with citations on its text."""
    supported = list(_supported(candidate))
    texts = {n: p.text.encode() for n, p in enumerate(content) if supported and p.type == "text"}
    cited: dict[int, list[Citation]] = {}
    for segment, sources in supported if texts else ():
        place, start, end = _locate(segment, texts)
        cited.setdefault(place, []).extend(
            Citation(url=source.url, title=source.title, start=start, end=end) for source in sources
        )
    return [
        part.model_copy(update={"citations": tuple(cited[place])}) if place in cited else part
        for place, part in enumerate(content)
    ]


def _supported(candidate: Json) -> Iterator[tuple[Json, list[Source]]]:
    """Each segment of the text that has sources, with those."""
    grounding = candidate.get("groundingMetadata") or {}
    chunks = dict(enumerate(source_of(each)[1] for each in grounding.get("groundingChunks", ())))
    for support in grounding.get("groundingSupports", ()):
        indexes = support.get("groundingChunkIndices", ())
        yield support.get("segment") or {}, [chunks[n] for n in indexes if n in chunks]
    # Passages that the model recited. The two services name this list differently.
    recited = candidate.get("citationMetadata") or {}
    for passage in (*recited.get("citationSources", ()), *recited.get("citations", ())):
        if passage.get("uri") or passage.get("title"):
            yield passage, [Source(url=passage.get("uri"), title=passage.get("title"))]


def _locate(segment: Json, texts: dict[int, bytes]) -> tuple[int, int | None, int | None]:
    """The index of a segment's part, and its span there in characters, if that can be found."""
    start, end = segment.get("startIndex", 0), segment.get("endIndex", 0)
    words = segment.get("text", "").encode(errors="replace")
    for place, text in texts.items():
        if 0 <= start < end <= len(text):
            if text[start:end] == words or (not words and len(texts) == 1):
                return place, _characters(text, start), _characters(text, end)
    for place, text in texts.items():
        if words and (start := text.find(words)) >= 0:
            return place, _characters(text, start), _characters(text, start + len(words))
    return max(texts), None, None


def _characters(text: bytes, offset: int) -> int:
    return len(text[:offset].decode(errors="ignore"))
