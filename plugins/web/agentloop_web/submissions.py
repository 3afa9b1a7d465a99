"""All that is taken from a client: a new message, decisions, and the results of external tools."""

import base64
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from starlette.exceptions import HTTPException

from agentloop import Deny, Result
from agentloop.decisions import Decision
from agentloop.errors import TranscriptError
from agentloop.transcript import DocumentPart, ImagePart, Message, Transcript

MAX_PARTS = 100
MAX_DECISIONS = 1000

DECLINED = Deny("the user declined.")

_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}")
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_TEXT_TYPES = ("text/plain", "text/markdown", "text/csv")

Piece = str | ImagePart | DocumentPart


@dataclass
class Submission:
    """One request, in terms that both protocols share.

    Attributes:
        prompt: The request's last message, if it is the user's. The chat may have it already.
        rewrite: Whether the prompt replaces its earlier self, or is to be answered again.
        key: Tells a rewrite that is sent twice from one that is meant twice.
        answer_id: The answer that the request is about, if it names one.
        cancelled: The calls among `approvals` that the user has passed over, and not decided on.
    """

    chat_id: str
    prompt: Message | None = None
    rewrite: Literal["edit", "regenerate"] | None = None
    key: str | None = None
    answer_id: str | None = None
    approvals: dict[str, bool | Deny] = field(default_factory=dict)
    results: dict[str, Result] = field(default_factory=dict)
    cancelled: set[str] = field(default_factory=set)

    def decisions_for(self, transcript: Transcript) -> dict[str, Decision]:
        """Those that a call waits for. Clients repeat old ones, and may invent others."""
        decisions: dict[str, Decision] = {}
        for call, state in transcript.open_calls():
            if state.waits_for == "approval" and call.id in self.approvals:
                decisions[call.id] = self.approvals[call.id]
            elif state.waits_for == "result" and call.id in self.results:
                decisions[call.id] = self.results[call.id]
        return decisions

    def fingerprint(self) -> str:
        """The same for each copy of a request to rewrite."""
        content = self.key or (self.prompt.model_dump_json() if self.prompt else "")
        return hashlib.sha256(f"{self.rewrite}:{content}".encode()).hexdigest()[:32]


def checked_id(id: str, of: str) -> str:
    """The id of a chat or a message. It has no "~", which marks the ids that we make."""
    if not _ID.fullmatch(id):
        rule = "1 to 128 letters, digits and _.:- characters, and begins with a letter or digit"
        raise HTTPException(400, f"The id of a {of} has {rule}.")
    return id


def approval(approved: bool, reason: str | None) -> bool | Deny:
    """A user's answer to a request for approval."""
    return approved or (Deny(reason) if reason and reason.strip() else DECLINED)


def prompt_of(id: str, pieces: Sequence[Piece]) -> Message:
    """The user's message."""
    if len(pieces) > MAX_PARTS:
        raise HTTPException(400, f"A message has at most {MAX_PARTS} parts.")
    try:
        content = [piece for piece in pieces if piece != ""]
        return Message.from_prompt(content, id=checked_id(id, "message"))
    except TranscriptError:
        raise HTTPException(400, "The message is empty.") from None


def attachment(url: str, name: str | None) -> Piece:
    """The file in a data URL. Any other URL would have a provider fetch what a stranger chose."""
    header, _, data = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise HTTPException(400, "An attachment must hold its data, in base64. Links are refused.")
    media_type = header.removeprefix("data:").partition(";")[0].lower()
    if media_type not in (known := (*_IMAGE_TYPES, "application/pdf", *_TEXT_TYPES)):
        raise HTTPException(415, f"An attachment must be one of: {', '.join(known)}.")
    try:
        content = base64.b64decode(data, validate=True)
    except ValueError:
        content = b""
    if not content:
        raise HTTPException(400, "An attachment is empty, or is not valid base64.")
    if media_type in _TEXT_TYPES:  # most providers take no document but a PDF
        return f"[{name or 'A file'}]\n{content.decode(errors='replace')}\n"
    kind = ImagePart if media_type in _IMAGE_TYPES else DocumentPart
    return kind(media_type=media_type, data=data, name=name)
