"""Finds a model's GGUF file, and downloads or converts it if it is not here yet.

A file gets its final name only once it is whole, so an interruption leaves nothing broken.
"""

import os
import re
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from agentloop import Settings
from agentloop.errors import AuthError, ConfigurationError, ModelNotFound, ProviderUnavailable

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

# The models that we convert ourselves, each at a fixed commit.
_CONVERTED = {
    DEFAULT_MODEL: "31b70e2e869a7173562077fd711b654946d38674",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
}
_HUB_FILE = re.compile(
    r"(?:https://)?(?:huggingface\.co/|hf\.co/|hf://)?(?P<repo>\w[\w.-]*/[\w.-]+)/"
    r"(?:(?:blob|resolve)/(?P<revision>[^/]+)/)?(?P<file>.+\.gguf)(?:\?.*)?"
)

_hub_settings = threading.Lock()  # `_fetching` changes them for the whole process


def model_name(settings: Settings) -> str:
    """The model that the caller named, or else the default."""
    return settings.model or settings.env.get("LOCAL_MODEL", DEFAULT_MODEL)


def model_file(settings: Settings) -> Path:
    """The GGUF file of the model that `settings` name. This may download gigabytes."""
    name = model_name(settings)
    path = Path(os.path.expanduser(name))
    if name in _CONVERTED:
        return _converted(name, settings)
    if os.path.isfile(path):
        return path
    # A slip in the name of a file in a folder here is not one to send to the hub.
    if (match := _HUB_FILE.fullmatch(name)) and not os.path.isdir(path.parts[0]):
        return _hub_file(match["repo"], unquote(match["file"]), match["revision"], settings)
    raise ConfigurationError(
        f"There is no model file {name}. Set LOCAL_MODEL to the path of a GGUF file, or to one on "
        "Hugging Face as OWNER/REPOSITORY/FILE.gguf."
    )


def _cache(settings: Settings) -> Path | None:
    folder = settings.env.get("LOCAL_CACHE_DIR")
    return Path(os.path.expanduser(folder)) if folder else None


def _hub_file(repo: str, file: str, revision: str | None, settings: Settings) -> Path:
    from huggingface_hub import try_to_load_from_cache

    if isinstance(known := try_to_load_from_cache(repo, file, _cache(settings), revision), str):
        return Path(known)
    with _hub_settings, _fetching(f"{repo}/{file}"):
        return _download(repo, revision, [file], _cache(settings), settings)[0]


def _converted(repo: str, settings: Settings) -> Path:
    from platformdirs import user_cache_path

    cache = _cache(settings) or user_cache_path("agentloop") / "models"
    target = cache / f"{repo.partition('/')[2]}-{_CONVERTED[repo][:8]}-Q8_0.gguf"
    if os.path.exists(target):
        return target

    from agentloop_local.convert import FILES, convert

    work = target.with_suffix(".work")
    with _hub_settings, _fetching(repo), _alone(target.with_suffix(".lock")):
        if not target.exists():
            folder = _download(repo, _CONVERTED[repo], list(FILES), work, settings)[0].parent
            _say(f"Converting it to {target}, which replaces the download.")
            convert(folder, work / target.name)
            with open(work / target.name, "rb+") as written:
                os.fsync(written.fileno())
            os.replace(work / target.name, target)
            shutil.rmtree(work, ignore_errors=True)
    return target


@contextmanager
def _alone(lock_file: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    lock_file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_file)
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        _say("Waiting for another process, which is fetching the model.")
        held = lock.acquire()
    with held:
        yield


def _download(
    repo: str, revision: str | None, files: list[str], cache: Path | None, settings: Settings
) -> list[Path]:
    import huggingface_hub as hub

    endpoint = settings.url("HF_ENDPOINT") if "HF_ENDPOINT" in settings.env else None
    token = settings.secret("HF_TOKEN") if "HF_TOKEN" in settings.env else None
    urls = [hub.hf_hub_url(repo, file, revision=revision, endpoint=endpoint) for file in files]
    size = sum(hub.get_hf_file_metadata(u, token=token, endpoint=endpoint).size or 0 for u in urls)
    _say(f"Downloading {repo} ({size / 1e9:.1f} GB). This happens only once.")
    return [
        Path(
            hub.hf_hub_download(
                repo, file, revision=revision, cache_dir=cache, token=token, endpoint=endpoint
            )
        )
        for file in files
    ]


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    """Keep the hub's client from reporting anything, and put its failures in our terms."""
    from huggingface_hub import constants, errors

    # Xet, its other means of transfer, has telemetry of its own.
    before = constants.HF_HUB_DISABLE_TELEMETRY, constants.HF_HUB_DISABLE_XET
    constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_XET = True
    try:
        yield
    except errors.GatedRepoError:
        message = f"{name} is gated. Accept its terms on Hugging Face, and set HF_TOKEN."
        raise AuthError(message, provider="local") from None
    except (
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
        errors.RemoteEntryNotFoundError,
    ):
        message = f"Hugging Face has no {name}. Check LOCAL_MODEL, or set HF_TOKEN if it's private."
        raise ModelNotFound(message, provider="local") from None
    except ConfigurationError:
        raise
    except Exception as error:
        on_disk = isinstance(error, OSError) and error.errno is not None
        advice = "Set LOCAL_CACHE_DIR to another folder" if on_disk else "Check the connection"
        reason = " ".join(str(error).split()).rstrip(".")
        message = f"Could not fetch {name}: {reason}. {advice}, and try again."
        raise ProviderUnavailable(message, provider="local") from None
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY, constants.HF_HUB_DISABLE_XET = before


def _say(news: str) -> None:
    print(news, file=sys.stderr, flush=True)
