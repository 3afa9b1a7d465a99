from typing import ClassVar

from agentloop_openai.testing import chat_reply
from agentloop_vllm import modal, vllm
from agentloop_vllm.testing import SAMPLES

from agentloop.testing import conformance


class TestVllm(conformance.ProviderConformance):
    factory = vllm
    variables: ClassVar = {"VLLM_BASE_URL": "{url}", "VLLM_API_KEY": "{key}", "VLLM_MODEL": "m"}
    reply = chat_reply
    samples = SAMPLES


class TestModal(conformance.ProviderConformance):
    factory = modal
    variables: ClassVar = {
        "MODAL_ENDPOINT_URL": "{url}",
        "MODAL_ENDPOINT_MODEL": "m",
        "MODAL_PROXY_TOKEN_ID": "wk-scripted",
        "MODAL_PROXY_TOKEN_SECRET": "{key}",
    }
    reply = chat_reply
    samples = SAMPLES
