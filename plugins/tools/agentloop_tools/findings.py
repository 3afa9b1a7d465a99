"""Lists what hosted tools did in a conversation, whichever providers ran them."""

from agentloop import Transcript
from agentloop.transcript import Citation, HostedToolPart, Part, Source


def hosted_calls(transcript: Transcript) -> list[HostedToolPart]:
    """Each call in order, with what came of it.

    A call whose result came in a later reply stands in the transcript twice, and here once.
    """
    calls: list[HostedToolPart] = []
    waiting: dict[str, int] = {}
    for part in _parts(transcript):
        if part.type != "hosted_tool":
            continue
        place = waiting.pop(part.id, None)
        if place is not None and calls[place].arguments == part.arguments:
            calls[place] = part
            continue
        if part.id and not (part.output or part.sources or part.is_error):
            waiting[part.id] = len(calls)
        calls.append(part)
    return calls


def citations(transcript: Transcript) -> list[Citation]:
    """Each citation in the text, in order."""
    texts = [part for part in _parts(transcript) if part.type == "text"]
    return [citation for text in texts for citation in text.citations]


def sources(transcript: Transcript) -> list[Source]:
    """Each page that was found, read or cited, once, in the order of its first mention."""
    found: dict[str, Source] = {}
    for part in _parts(transcript):
        if part.type == "hosted_tool" or part.type == "text":
            for source in part.citations if part.type == "text" else part.sources:
                key = source.url or source.title
                if key and not (key in found and found[key].title):
                    found[key] = Source(url=source.url, title=source.title)
    return list(found.values())


def _parts(transcript: Transcript) -> list[Part]:
    return [part for message in transcript.messages for part in message.content]
