from typing import ClassVar

from agentloop_bedrock import bedrock
from agentloop_bedrock.testing import SAMPLES, converse_reply, hosted_blocks

from agentloop.provider import HostedTool, StopReason
from agentloop.testing import conformance

CODE = hosted_blocks("nova_code_interpreter", {"snippet": "6"}, {"json": {"stdOut": "6"}})
SEARCH = hosted_blocks("nova_grounding", {"query": "tides"}, {"text": "[HIDDEN]"})


class TestClaudeWithAKey(conformance.ProviderConformance):
    factory = bedrock
    variables: ClassVar = {"BEDROCK_BASE_URL": "{url}", "BEDROCK_API_KEY": "{key}"}
    reply = converse_reply
    samples = SAMPLES


class TestNovaSigned(conformance.ProviderConformance):
    factory = bedrock
    variables: ClassVar = {
        "BEDROCK_BASE_URL": "{url}",
        "BEDROCK_MODEL": "us.amazon.nova-2-lite-v1:0",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "AKIDFAKE",
        "AWS_SECRET_ACCESS_KEY": "fake-secret",
        "AWS_SESSION_TOKEN": "{key}",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    reply = converse_reply
    samples: ClassVar = [
        (StopReason.MAX_TOKENS, converse_reply("<thinking>Hm", finish="max_tokens")),
        (StopReason.END_TURN, converse_reply("", "<thinking> Hm.</thinking>\nHere.")),
        (HostedTool(kind="code_execution"), converse_reply(*CODE, "Six.")),
        (HostedTool(kind="web_search"), converse_reply(*SEARCH, "At six.")),
    ]
