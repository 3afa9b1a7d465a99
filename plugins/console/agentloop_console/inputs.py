"""Reads what users bring: tools files, env files, schemas, attachments and piped text."""

import inspect
import io
import json
import mimetypes
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from symtable import Symbol, symtable
from threading import Timer
from types import ModuleType
from typing import Any, BinaryIO

from agentloop.errors import ConfigurationError, TranscriptError
from agentloop.tools import Tool
from agentloop.transcript import MediaPart, Transcript, media_class
from agentloop_console.terminal import note

PromptPart = str | MediaPart

MAX_INPUT = 32 * 2**20
_MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
# By suffix, because systems disagree on these types, and some take TypeScript for video.
_RECORDING_SUFFIXES = (".wav", ".mp3", ".mp4", ".mov", ".webm")


def read_tools(path: str) -> list[Callable[..., Any]]:
    """The public functions and `tool` objects that a file defines, without those it imports."""
    source = Path(path).read_bytes()
    module = _import(source, path)
    symbols = symtable(source, path, "exec").get_symbols()  # type: ignore[arg-type]
    values = [(each, vars(module).get(each.get_name())) for each in symbols if each.is_assigned()]
    found = [
        value
        for symbol, value in values
        if callable(value) and not symbol.get_name().startswith("_")
        if isinstance(value, Tool) or _is_own_function(value, symbol, module)
    ]
    if not found:
        raise ConfigurationError(f"{path} has no tools: define a public function in it.")
    # `safe = tool(risky, needs_approval=True)` must not leave `risky` on offer beside it.
    wrapped = [each.function for each in found if isinstance(each, Tool)]
    return [each for each in dict.fromkeys(found) if each not in wrapped]


def _is_own_function(value: Callable[..., Any], symbol: Symbol, module: ModuleType) -> bool:
    """Made by a `def`, whatever its decorators; or made by this file's code and then named."""
    function = inspect.unwrap(value)
    return inspect.isfunction(function) and (
        symbol.is_namespace() or function.__module__ == module.__name__
    )


def _import(source: bytes, path: str) -> ModuleType:
    """Run a file as a module that can import its neighbours, and that hides no other module."""
    name = f"agentloop_tools_file_{len(sys.modules)}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = path
    sys.path.append(os.path.dirname(os.path.realpath(path)))
    with loading(path, path):
        exec(compile(source, path, "exec"), vars(module))  # noqa: S102
    return module


@contextmanager
def loading(name: str, path: str | None) -> Iterator[None]:
    """Run a user's code. If it fails, say how, and at which line of the file `path`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == path]
        place = f" at line {lines[-1]}" if lines else ""
        hint = " It must be Python, saved as UTF-8." if isinstance(error, SyntaxError) else ""
        raise ConfigurationError(
            f"{name} failed to load{place}: {type(error).__name__}: {str(error).rstrip('.')}.{hint}"
        ) from error


def load_env_files(paths: Iterable[str]) -> None:
    """Set the variables of these files, over the shell's."""
    for path in paths:
        os.environ.update(read_env(path))


def read_env(path: str) -> dict[str, str]:
    """The variables of a file of NAME=value lines. A line that is something else is an error."""
    from dotenv.parser import parse_stream

    variables = {}
    for line in parse_stream(io.StringIO(_decode(Path(path).read_bytes(), path), newline=None)):
        if line.key and line.value is not None and re.fullmatch(r"[\w.-]+", line.key, re.ASCII):
            variables[line.key] = line.value
        elif line.key or line.error:
            text = line.original.string
            number = line.original.line + text[: -len(text.lstrip())].count("\n")
            raise ConfigurationError(
                f"Line {number} of {path} is not NAME=value: mend it, or start it with #."
            )
    return variables


def read_schema(path: str) -> dict[str, Any]:
    """A JSON Schema."""
    try:
        schema = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(f"The schema {path} is not valid JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise ConfigurationError(f'The schema {path} must look like {{"type": "object", ...}}.')
    return schema


def read_transcript(name: str) -> Transcript | None:
    """The transcript in the file `name`, or None if `name` is a conversation's id."""
    if not (name.lower().endswith(".json") or (os.sep in name and os.path.exists(name))):
        return None
    try:
        return Transcript.model_validate_json(Path(name).read_bytes())
    except TranscriptError as error:
        raise TranscriptError(f"{name}: {error}") from None


def read_prompt(
    words: Iterable[str], attachments: Iterable[str], *, piped: bool
) -> list[PromptPart]:
    """The attachments, then any piped text if `piped`, then the prompt itself."""
    pieces = [_attachment(Path(path)) for path in attachments]
    texts = [" ".join(words)]
    if piped and sys.stdin and not sys.stdin.isatty():
        texts.insert(0, _piped_text())
    text = "\n\n".join(text.strip("\r\n") for text in texts if text.strip())
    return [*pieces, text] if text else pieces


def _piped_text() -> str:
    """A parent may have left us a pipe that it never closes, so a long wait is explained."""
    hint = Timer(3, note, ["Waiting for piped input to end. To send none, add </dev/null."])
    hint.start()
    try:
        return _decode(_bounded(sys.stdin.buffer, "The piped input"), "The piped input")
    finally:
        hint.cancel()


def _attachment(path: Path) -> PromptPart:
    with path.open("rb") as file:
        content = _bounded(file, str(path))
    # Python's own list of types lacks WebP before 3.13.
    kind = "image/webp" if path.suffix.lower() == ".webp" else mimetypes.guess_type(path)[0]
    if kind and (kind in _MEDIA_TYPES or path.suffix.lower() in _RECORDING_SUFFIXES):
        return media_class(kind).from_bytes(content, kind, path.name)
    advice = "Attach UTF-8 text, or a PDF, image, audio or video file named as such."
    return f"The file {path.name}:\n\n{_decode(content, str(path), advice)}\n\n"


def _bounded(file: BinaryIO, subject: str) -> bytes:
    if len(content := file.read(MAX_INPUT + 1)) > MAX_INPUT:
        raise ConfigurationError(f"{subject} is over {MAX_INPUT >> 20} MiB: send a part of it.")
    return content


def _decode(content: bytes, subject: str, advice: str = "Save it as UTF-8.") -> str:
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := content.decode("utf-8-sig")):
            return text
    raise ConfigurationError(f"{subject} is not UTF-8 text. {advice}")
