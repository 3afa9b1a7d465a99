"""The factory behind the provider `bedrock`."""

import re
from urllib.parse import urlsplit

from agentloop import Settings
from agentloop.discovery import provider
from agentloop.errors import ConfigurationError
from agentloop.wire import Endpoint, WireClient
from agentloop_bedrock.converse import ConverseCodec
from agentloop_bedrock.signing import Signer, profile_region

DEFAULT_MODEL = "global.anthropic.claude-sonnet-5-6"
KEY = "BEDROCK_API_KEY"
# In each of these, the first that is set counts.
KEYS = (KEY, "AWS_BEARER_TOKEN_BEDROCK")
URLS = ("BEDROCK_BASE_URL", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME")
REGIONS = ("BEDROCK_REGION", "AWS_REGION", "AWS_DEFAULT_REGION")

_REGION = r"[a-z]{2,4}(?:-[a-z]+)+-\d+"


@provider(
    "Amazon Bedrock's models, through Converse",
    key=KEY,
    optional=(
        KEY,
        "BEDROCK_MODEL",
        "BEDROCK_BASE_MODEL",
        "BEDROCK_BASE_URL",
        "BEDROCK_CACHE_TTL",
        "AWS_REGION",
        "AWS_PROFILE",
        "AWS_ACCESS_KEY_ID",
    ),
    features=("streaming", "reasoning", "caching", "images", "PDFs", "video", "typed output"),
)
def bedrock(settings: Settings) -> WireClient:
    """Converse, with an API key if one is set, and else signed with AWS's credentials."""
    model = settings.model or settings.require("BEDROCK_MODEL", DEFAULT_MODEL)
    # The variable describes the model in the other variable, and no model that the caller names.
    described = settings.model in (None, settings.env.get("BEDROCK_MODEL", settings.model))
    codec = ConverseCodec(
        model,
        base_model=settings.env.get("BEDROCK_BASE_MODEL") if described else None,
        cache_ttl=settings.choice("BEDROCK_CACHE_TTL", ("5m", "1h"), "5m"),
    )
    key, url_variable = _first_set(settings, KEYS), _first_set(settings, URLS)
    url = settings.url(url_variable) if url_variable else ""
    region = "" if key and url else _region(settings, url, model)
    domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
    host = f"bedrock-runtime.{region}.{domain}"
    endpoint = Endpoint(
        "bedrock",
        url or f"https://{host}",
        {"authorization": settings.secret(key).bearer()} if key else {},
        key_variable=key or "your AWS credentials and their permissions",
        hosted_tools=codec.hosted_tools,
        request_id_headers=("x-amzn-requestid",),
        credentials=None if key else Signer(settings, region),
        own_hosts=(host,),
    )
    return WireClient(codec, endpoint, settings)


def _first_set(settings: Settings, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in settings.env), None)


def _region(settings: Settings, url: str, model: str) -> str:
    """An address or an ARN works in its own region alone, so those outrank the variables."""
    in_url = re.search(rf"\.({_REGION})\.(vpce\.)?(amazonaws|api\.aws)", urlsplit(url).netloc)
    if named := in_url or re.match(rf"arn:[\w-]+:\w+:({_REGION}):", model):
        return named[1]
    variable = _first_set(settings, REGIONS)
    region = settings.env[variable] if variable else profile_region(settings.env)
    if not region:
        raise ConfigurationError("Set AWS_REGION to use the provider bedrock, such as us-east-1.")
    if not re.fullmatch(_REGION, region):  # it becomes part of the host that gets the credentials
        source = variable or "The AWS profile's region"
        raise ConfigurationError(f"{source} must be a region such as us-east-1, not {region!r}.")
    return region
