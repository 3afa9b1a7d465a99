"""The agentloop loop as a Temporal workflow.

`client` starts and steers conversations. In workflow code, `workflow` drives the core's loop on a
`workflow_runtime`, which sends each step out through `dispatch`. On a `worker`, a `session` carries
the steps out, and `reports` what its hooks and sub-agents record.
"""

from agentloop.errors import RunCancelled
from agentloop_temporal.client import Conversation, Conversations
from agentloop_temporal.faults import WorkerLost
from agentloop_temporal.records import Status
from agentloop_temporal.worker import AgentWorker
from agentloop_temporal.workflow import ConversationWorkflow

__all__ = [
    "AgentWorker",
    "Conversation",
    "ConversationWorkflow",
    "Conversations",
    "RunCancelled",
    "Status",
    "WorkerLost",
]
