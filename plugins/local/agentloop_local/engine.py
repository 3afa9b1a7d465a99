"""Runs a model on OpenVINO. This is the only module that imports it.

One generation runs at a time in a process, because each uses every core.
"""

import atexit
import json
import os
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from functools import cache, reduce
from importlib import import_module
from operator import add, or_
from pathlib import Path
from queue import Empty, Queue
from typing import Any, NamedTuple

from agentloop.errors import ConfigurationError, ProviderError
from agentloop.wire import Json
from agentloop_local.facts import SERVER_ADVICE

# OpenVINO's tokenizer silently cuts its result at this many tokens.
_TOKENIZER_LIMIT = 8192
# Reading a prompt cannot be interrupted, so it is read into the prefix cache in such steps.
_PROMPT_STEP = 256
_POLL_SECONDS = 0.1

_busy = threading.Lock()
_exiting = threading.Event()


class Form(NamedTuple):
    """One thing that a reply may be: JSON that fits a schema, between two fixed texts."""

    schema: Json
    before: str = ""
    after: str = ""


class Task(NamedTuple):
    """What to generate.

    Attributes:
        options: Fields of OpenVINO's `GenerationConfig`.
        forms: The reply is held to one of these, if there are any. A user's schema comes first.
    """

    prompt: list[int]
    max_tokens: int
    end_tokens: frozenset[int]
    options: Json
    forms: tuple[Form, ...] = ()


class Progress(NamedTuple):
    """New text, the tokens generated so far, and whether the model has ended its turn."""

    text: str = ""
    tokens: int = 0
    ended: bool = False


class Engine:
    """A loaded model, which many threads may share."""

    def __init__(self, path: Path) -> None:
        self._path, self._pipeline = path, None
        _runtime()
        with _busy:
            self._tokenizer = self._loaded().get_tokenizer()

    def close(self) -> None:
        """Free the model's memory. A later generation loads it again."""
        self._pipeline = None

    def encode(self, text: str) -> Iterator[int]:
        """The tokens of any amount of text, made as they are asked for."""
        _runtime()
        if len(text) <= 4 * _TOKENIZER_LIMIT:
            tokens = self._tokenizer.encode(text, add_special_tokens=False).input_ids.data[0]
            if len(tokens) < _TOKENIZER_LIMIT:
                yield from tokens.tolist()
                return
        middle = len(text) // 2
        middle = space if (space := text.rfind(" ", middle // 2, middle)) > 0 else middle
        yield from self.encode(text[:middle])
        yield from self.encode(text[middle:])

    def generate(self, task: Task) -> Generator[Progress | None, None, None]:
        """Yield progress, and None while there is none. Closing this stops the generation."""
        news: Queue[Progress | Exception | None] = Queue()
        closed = threading.Event()

        def work() -> None:
            try:
                with _busy:
                    self._run(task, news.put, lambda: closed.is_set() or _exiting.is_set())
            except Exception as error:
                news.put(error)
            news.put(None)

        threading.Thread(target=work, name="agentloop-local", daemon=True).start()
        try:
            while True:
                try:
                    item = news.get(timeout=_POLL_SECONDS)
                except Empty:
                    yield None
                    continue
                if item is None:
                    return
                if isinstance(item, Exception):
                    message = f"The model failed: {_reason(item)}."
                    raise ProviderError(message, provider="local", request_sent=True)
                yield item
        finally:
            closed.set()

    def _loaded(self) -> Any:
        if (pipeline := self._pipeline) is None:
            try:
                pipeline = self._pipeline = _runtime().LLMPipeline(self._path, "CPU")
            except (RuntimeError, LookupError, ValueError) as error:
                message = f"OpenVINO cannot load {self._path} ({_reason(error)}). {SERVER_ADVICE}"
                raise ConfigurationError(message) from None
        return pipeline

    def _run(
        self, task: Task, report: Callable[[Progress], None], stopped: Callable[[], bool]
    ) -> None:
        import numpy as np

        genai = _runtime()
        for length in (*range(_PROMPT_STEP, len(task.prompt), _PROMPT_STEP), None):
            if stopped():
                return
            prompt = genai.openvino.Tensor(np.array([task.prompt[:length]], dtype=np.int64))
            if length:
                self._loaded().generate(prompt, genai.GenerationConfig(max_new_tokens=1))
                report(Progress())
        config = genai.GenerationConfig(
            max_new_tokens=task.max_tokens, stop_token_ids=set(task.end_tokens), **task.options
        )
        if task.forms:
            config.structured_output_config = self._grammar(task.forms)
        self._loaded().generate(prompt, config, _streamer(self._tokenizer, task, report, stopped))

    def _grammar(self, forms: tuple[Form, ...]) -> Any:
        """A schema with a feature that grammars lack, such as lookbehind, allows any object."""
        import numpy as np

        genai = _runtime()
        grammar = _one_of(forms)
        trial = genai.GenerationConfig(max_new_tokens=1, structured_output_config=grammar)
        try:
            self._loaded().generate(genai.openvino.Tensor(np.zeros((1, 1), np.int64)), trial)
        except RuntimeError:
            return _one_of((Form({"type": "object", "additionalProperties": True}), *forms[1:]))
        return grammar


def _one_of(forms: tuple[Form, ...]) -> Any:
    kit = _runtime().StructuredOutputConfig
    options = []
    for schema, before, after in forms:
        pieces = [kit.JSONSchema(json.dumps(schema))]
        if before:
            pieces[:0] = kit.ConstString(before), kit.Regex(r"[ \n]?")
        if after:
            pieces += kit.Regex(r"\n?"), kit.ConstString(after)
        options.append(reduce(add, pieces))
    return kit(structural_tags_config=reduce(or_, options))


def _streamer(
    tokenizer: Any, task: Task, report: Callable[[Progress], None], stopped: Callable[[], bool]
) -> Any:
    genai, count, ended = _runtime(), 0, False
    decoder = genai.TextStreamer(
        tokenizer, lambda text: report(Progress(text, count)), {"skip_special_tokens": False}
    )

    class Streamer(genai.StreamerBase):  # type: ignore[misc,name-defined]
        def write(self, tokens: int | list[int]) -> Any:
            nonlocal count, ended
            for token in tokens if isinstance(tokens, list) else [tokens]:
                count, ended = count + 1, token in task.end_tokens
                if not ended:
                    decoder.write(token)
            return genai.StreamingStatus.CANCEL if stopped() else genai.StreamingStatus.RUNNING

        def end(self) -> None:
            decoder.end()
            report(Progress("", count, ended))

    return Streamer()


def _reason(error: Exception) -> str:
    """OpenVINO's messages open with the places in its source that they passed through."""
    return str(error).strip().rpartition("\n")[2].rstrip(".")


def _runtime() -> Any:
    genai, process = _imported()
    if process != os.getpid():  # its threads are gone, and it would wait for them for ever
        raise ConfigurationError(
            "The provider local cannot run in a process forked after a model was loaded. "
            'Start processes with the method "spawn", or make the agent after forking.'
        )
    return genai


@cache
def _imported() -> tuple[Any, int]:
    # OpenVINO reports being imported, unless it cannot find the package that does so.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        genai = import_module("openvino_genai")
    except ImportError as error:  # its own pins allow an openvino that it cannot load
        message = f"OpenVINO does not load ({error}). Run: pip install -U openvino openvino-genai"
        raise ConfigurationError(message) from None
    atexit.register(_halt, os.getpid())
    return genai, os.getpid()


def _halt(process: int) -> None:
    """Python aborts if it shuts down around a thread in native code, so wait for it to leave."""
    if process == os.getpid():
        _exiting.set()
        _busy.acquire()
