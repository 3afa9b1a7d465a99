"""Writes whatever a tool returned as JSON, with all of its data.

`str` would abridge a table or an array, and would give only an address for a row. A value that
cannot be written becomes a note in its place, and never costs the rest. The libraries whose types
are known here are never imported: their types are recognised by module or by method.
"""

import dataclasses
import json
from base64 import b64encode
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from inspect import ismemberdescriptor
from itertools import islice
from math import isfinite
from types import SimpleNamespace
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_jsonable_python

from agentloop.errors import logger
from agentloop.record import Json
from agentloop.secret import credentials_in
from agentloop.transcript import ImagePart, MediaPart

MAX_ITEMS = 1_000_000
"""Of an iterator, which may have no end."""
MAX_OBJECT_DEPTH = 3
"""Of objects that are written by their attributes, which may lead through a whole program."""

# How rows, arrays and tables give their data: named tuples, Polars, Arrow, NumPy and most SDKs.
_EXPORTS = ("_asdict", "to_dicts", "to_pylist", "as_py", "tolist", "to_list", "to_dict")
# Python refuses to write an integer of over 4,300 digits.
_MAX_INTEGER_BITS = 14_000

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


class JsonWriter:
    """Writes the values of one result. Files among them are collected in `media`."""

    def __init__(self) -> None:
        self.media: list[MediaPart] = []
        self._enclosing: set[int] = set()
        self._object_depth = 0
        self._has_logged = False

    def write(self, value: object) -> str:
        """The JSON text."""
        return _encode(self._plain(value))

    def _plain(self, value: Any) -> Any:
        """A value of JSON's own types."""
        kind = type(value)
        if kind is str or kind is bool or value is None:
            return value
        if kind is int:
            return value if value.bit_length() < _MAX_INTEGER_BITS else hex(value)
        if kind is float:
            return value if isfinite(value) else json.dumps(value)
        if id(value) in self._enclosing:
            return f"[The enclosing {kind.__name__} again]"
        self._enclosing.add(id(value))
        try:
            if kind is dict:
                return self._object(value.items())
            if kind is list or kind is tuple:
                return [self._plain(item) for item in value]
            return self._other(value)
        except Exception as error:
            return self._note(f"A {kind.__name__} that cannot be written", error)
        finally:
            self._enclosing.discard(id(value))

    def _other(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, MediaPart):
            self.media.append(value)
            return f"[Attachment {len(self.media)}: {value.name or value.type}]"
        if isinstance(value, Enum):
            return self._plain(value.value)
        if isinstance(value, bytes | bytearray | memoryview):
            return _from_bytes(bytes(value))
        if hasattr(kind, "__pydantic_serializer__"):
            return self._model(value)
        if dataclasses.is_dataclass(kind):
            return self._attributes(value, [field.name for field in dataclasses.fields(value)])
        if isinstance(value, Mapping):
            return self._object(value.items())
        if _comes_from(value, "sqlite3") and hasattr(kind, "keys"):
            return self._object(zip(value.keys(), value, strict=True))
        if _comes_from(value, "pandas") and hasattr(kind, "isna") and hasattr(kind, "index"):
            return self._table(value)
        if (exported := _exported(value)) is not value:
            return self._plain(exported)
        # A class that says how it reads, as a network or a parsed page does, is not taken apart.
        reads_as_text = isinstance(value, str) or _has(kind, "__str__")
        if isinstance(value, list | tuple) or (isinstance(value, Iterable) and not reads_as_text):
            return self._items(value)
        return self._single(value)

    def _single(self, value: Any) -> Any:
        with suppress(PydanticSerializationError):  # it knows dates, decimals, paths and the like
            return self._plain(to_jsonable_python(value))
        kind = type(value)
        describes_itself = _has(kind, "__str__") or _has(kind, "__repr__")
        if describes_itself and not isinstance(value, SimpleNamespace):
            return str(value)
        slots = [name for name in dir(kind) if ismemberdescriptor(getattr(kind, name, None))]
        names = [*getattr(value, "__dict__", ()), *slots]
        # Nobody chose these attributes for a model, so what looks like a credential stays out.
        names = [name for name in names if not (name.startswith("_") or _is_credential(name))]
        if not names or self._object_depth == MAX_OBJECT_DEPTH:
            return str(value)
        self._object_depth += 1
        try:
            return self._attributes(value, names)
        finally:
            self._object_depth -= 1

    def _object(self, pairs: Iterable[tuple[Any, Any]]) -> Json:
        """Keys that read alike, as 1 and "1" do, or two columns of one name, are numbered."""
        written: Json = {}
        repeats: Counter[str] | None = None
        for key, value in pairs:
            name = base = key if type(key) is str else self._key(key)
            while name in written:
                repeats = repeats or Counter()
                repeats[base] += 1
                name = f"{base} ({repeats[base] + 1})"
            written[name] = self._plain(value)
        return written

    def _key(self, key: object) -> str:
        if isinstance(key, tuple):
            return ",".join(map(self._key, key))
        plain = self._plain(key)
        return plain if isinstance(plain, str) else _encode(plain)

    def _items(self, values: Iterable[Any]) -> list[Any]:
        written = []
        try:
            for value in islice(values, MAX_ITEMS + 1):
                written.append(self._plain(value))
        except Exception as error:
            return [*written, self._note("The rest cannot be read", error)]
        if len(written) > MAX_ITEMS:
            written[-1] = f"[Only the first {MAX_ITEMS:,} items were read]"
        return written

    def _attributes(self, value: object, names: list[str]) -> Json:
        return {name: self._attempt(getattr, value, name) for name in names}

    def _attempt(self, read: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        try:
            return self._plain(read(*arguments, **keywords))
        except Exception as error:
            return self._note("A value that cannot be read", error)

    def _model(self, model: Any) -> Any:
        """Through the model's own serializer, so that what it excludes or masks stays so."""
        serializer, attached = model.__pydantic_serializer__, len(self.media)

        def dump(**options: Any) -> Any:
            try:
                text = serializer.to_json(model, by_alias=True, fallback=self._plain, **options)
                return from_json(text)
            except ValueError:  # as for bytes that are no text
                del self.media[attached:]
                return serializer.to_python(model, by_alias=True, **options)

        with suppress(Exception):
            return self._plain(dump(warnings=False))
        kind = type(model)
        written: Json = {}
        names = [*kind.__pydantic_fields__, *getattr(kind, "model_computed_fields", ())]
        for name in [*names, *(getattr(model, "model_extra", None) or ())]:
            attached = len(self.media)
            field = self._attempt(dump, include={name}, warnings=False)
            written |= field if isinstance(field, dict) else {name: field}
        return written

    def _table(self, table: Any) -> Any:
        """A pandas table as a list of rows. An index counts as data unless it only numbers them."""
        index = table.index
        is_numbering = index.names == [None] and list(index) == list(range(len(index)))
        cells = table.astype(object).where(table.notna(), None)
        if table.ndim == 1:
            return self._plain(cells.tolist()) if is_numbering else self._object(cells.items())
        labels = [] if is_numbering else [name or "index" for name in index.names]
        rows = []
        for label, *row in cells.itertuples(name=None):
            if not is_numbering:
                row = [*label, *row] if len(labels) > 1 else [label, *row]
            rows.append(self._object(zip([*labels, *table.columns], row, strict=True)))
        return rows

    def _note(self, text: str, error: Exception) -> str:
        """As with a tool's exception, the model gets only the class. One log line is enough."""
        if not self._has_logged:
            self._has_logged = True
            logger.warning(
                "Part of a tool's result is left out. %s: %s.", text, type(error).__name__
            )
        return f"[{text}: {type(error).__name__}]"


def _exported(value: Any) -> Any:
    """The data of a library's row, array, image or response. Any other value is returned itself."""
    kind = type(value)
    if kind.__name__ in ("NAType", "NaTType"):
        return None
    if _comes_from(value, "numpy") and hasattr(kind, "dtype"):
        return _from_numpy(value)
    if _comes_from(value, "PIL") and hasattr(kind, "_repr_png_"):
        return ImagePart.from_bytes(value._repr_png_(), "image/png")
    if kind.__name__ == "Response" and hasattr(value, "status_code") and hasattr(kind, "text"):
        return {"status_code": value.status_code, "text": value.text}
    for name in _EXPORTS:
        if callable(getattr(kind, name, None)):
            return getattr(value, name)()
    return value


def _from_numpy(value: Any) -> Any:
    if value.dtype.names:
        return list(value) if value.ndim else {name: value[name] for name in value.dtype.names}
    # `tolist` gives times as counts of nanoseconds, and leaves the widest numbers as they are.
    if value.dtype.kind in "mM" or value.dtype.char in "gG":
        value = value.astype(str)
    return value.tolist()


def _from_bytes(data: bytes) -> str | Json:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return {"base64": b64encode(data).decode()}


def _comes_from(value: object, package: str) -> bool:
    return any(base.__module__.partition(".")[0] == package for base in type(value).__mro__)


def _is_credential(name: str) -> bool:
    return any(credentials_in("any value", name))


def _has(kind: type, method: str) -> bool:
    """Whether the class has a better version of a method than every object has."""
    return getattr(kind, method) is not getattr(object, method)
