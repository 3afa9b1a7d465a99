"""The hook `meter`, which prints what each run used."""

import sys

from agentloop import hookimpl
from agentloop.summary import ConversationSummary


class Meter:
    @hookimpl
    def on_conversation_end(self, summary: ConversationSummary) -> None:
        print(f"meter: {summary.provider} used {summary.usage.total_tokens}", file=sys.stderr)
