"""Prices a call by the list that genai-prices ships, which is slow to import."""

import re

import genai_prices
from genai_prices.types import PriceCalculation

from agentloop.provider import Usage
from agentloop_prices._tokens import Tokens

# Whoever runs these sets their price, whatever a vendor asks for a model of the same name.
_SELF_HOSTED = ("local", "modal", "vllm")
# The list's name for one of our providers, where the two differ.
_SELLER_OF_PROVIDER = {"bedrock": "aws", "gemini": "google"}
# The hosts that the list does not know.
_SELLER_OF_HOST = {
    r"bedrock-(mantle|runtime(-fips)?)\.[\w-]+\.(api\.aws|amazonaws\.com)": "aws",
    r"[\w-]+\.bedrock-runtime\.[\w-]+\.vpce\.amazonaws\.com": "aws",
    r"aws-external-anthropic\.[\w-]+\.api\.aws": "anthropic",
    r"\w+\.api\.openai\.com": "openai",
}
_BEDROCK_ID = r"arn:aws|([\w-]+\.)?anthropic\.claude-"
# Claude's tokens cost a tenth more when it must run in one region. The list has that for Bedrock.
_REGIONAL_PREMIUM = 0.1
_REGIONAL_VERTEX = r"([\w-]+-aiplatform|aiplatform\.\w+\.rep)\.googleapis\.com"
_BEFORE_THE_PREMIUM = r"claude-(\d|\w+-4-[01]$)"


def listed_cost(provider: str, model: str, usage: Usage) -> float | None:
    """The cost in US dollars, or None if the list has no price for this model from this seller."""
    found = _calculation(provider, model, usage)
    # The library counts a missing rate as zero.
    if not found or None in (found.model_price.input_mtok, found.model_price.output_mtok):
        return None
    premium = _REGIONAL_PREMIUM if _is_regional(found, usage) else 0
    return float(found.total_price) + premium * float(found.input_price + found.output_price)


def _calculation(provider: str, model: str, usage: Usage) -> PriceCalculation | None:
    host = usage.host
    seller = _seller_at(host) if host else _seller_of(provider, model)
    if provider in _SELF_HOSTED or not (seller or host):
        return None
    counts, context = _counts(usage), _context(usage)
    try:
        if seller:
            found = genai_prices.calc_price(
                counts, model, provider_id=seller, price_context=context
            )
            # The library takes "my-openai-proxy" for OpenAI.
            return found if found.provider.id == seller else None
        found = genai_prices.calc_price(
            counts, model, provider_api_url=f"https://{host}/", price_context=context
        )
    except LookupError:
        return None
    # It also takes "api.openai.com.example.net" for OpenAI. A pattern may omit the last label.
    whole_host = re.fullmatch(rf"(?:{found.provider.api_pattern})\w*/?", f"https://{host}/")
    return found if whole_host and found.provider.id not in _SELF_HOSTED else None


def _seller_at(host: str) -> str | None:
    return next((name for form, name in _SELLER_OF_HOST.items() if re.fullmatch(form, host)), None)


def _seller_of(provider: str, model: str) -> str | None:
    if provider == "openai" and model.startswith("gpt-oss"):
        return None  # OpenAI's API does not serve it, so some other server has answered
    if provider == "anthropic" and re.match(_BEDROCK_ID, model):
        return "aws"
    return _SELLER_OF_PROVIDER.get(provider, provider)


def _counts(usage: Usage) -> genai_prices.Usage:
    """The library's counts each include their parts, and it refuses a part above its whole."""
    tokens = Tokens.of(usage)
    written = tokens.written + tokens.written_for_an_hour
    output_audio = _within(usage.output_audio_tokens, tokens.output)
    output_image = _within(usage.output_image_tokens, tokens.output - output_audio)
    output_text = tokens.output - output_audio - output_image
    return genai_prices.Usage(
        input_tokens=tokens.fresh + tokens.read + written,
        output_tokens=tokens.output,
        cache_read_tokens=tokens.read,
        cache_write_tokens=written,
        cache_write_1h_tokens=tokens.written_for_an_hour,
        input_audio_tokens=_within(usage.input_audio_tokens, tokens.fresh),
        cache_audio_read_tokens=0,
        cache_audio_write_tokens=0,
        output_audio_tokens=output_audio,
        output_image_tokens=output_image,
        output_reasoning_tokens=_within(usage.reasoning_tokens, output_text),
        output_audio_reasoning_tokens=0,
        output_image_reasoning_tokens=0,
        web_searches=max(usage.web_searches or 0, 0),
        storage_searches=max(usage.file_searches or 0, 0),
        code_executions=max(usage.code_executions or 0, 0),
    )


def _within(part: int | None, whole: int) -> int:
    return max(0, min(part or 0, whole))


def _context(usage: Usage) -> dict[str, str]:
    tier = (usage.service_tier or "").lower()
    context = {"processing" if tier == "batch" else "service_tier": tier, "speed": usage.speed}
    return {name: value for name, value in context.items() if value}


def _is_regional(found: PriceCalculation, usage: Usage) -> bool:
    model = found.model.id
    if not model.startswith("claude-") or re.match(_BEFORE_THE_PREMIUM, model):
        return False
    return usage.region == "us" or bool(re.fullmatch(_REGIONAL_VERTEX, usage.host or ""))
