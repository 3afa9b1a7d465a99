"""Keeps images, documents, audio and video within what a target takes. A codec sets `Codec.media`.

Media is sent as what its bytes are, whatever type was declared. What the target cannot take from
a tool becomes a note in that tool's result, and the transcript keeps the original. A user's own
media is never left out: it is refused with a `ConfigurationError`, or by the server.

A codec need not handle refusals of media. When a request that holds a tool's media is refused,
and `Codec.learn` has no answer, the client tries again with less, and remembers what worked.
"""

from agentloop.wire.media._rules import COMMON_IMAGES, PDF, TEXT_ONLY, MediaRules

__all__ = ["COMMON_IMAGES", "PDF", "TEXT_ONLY", "MediaRules"]
