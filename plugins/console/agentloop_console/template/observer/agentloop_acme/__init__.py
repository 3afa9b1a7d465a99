"""The observer `acme`. When an agent names it, its class is called with no arguments."""

import sys

from agentloop import hookimpl
from agentloop.summary import ConversationSummary


class AcmeObserver:
    """Reports how each run ended, and what it used."""

    @hookimpl
    def on_conversation_end(self, summary: ConversationSummary) -> None:
        """Write one line. A summary holds no prompt or reply, so it is safe to send anywhere."""
        print(f"{summary.status}: {summary.usage.total_tokens} tokens", file=sys.stderr)
