"""Decoding a row's tests from JSON, compressed pickles and Python source.

Only plain data is loaded from a pickle, since a row must not run code in the trainer.
"""

import ast
import base64
import io
import json
import pickle
import re
import warnings
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from types import CodeType
from typing import Any

from rl_rewards.errors import excerpt
from rl_rewards.plain import from_array
from rl_rewards.rewards.stored import is_padding
from rl_rewards.runtime.parsing import parse_literal, parse_printed, parse_python

MAX_DECOMPRESSED_BYTES = 1 << 30
MAX_NESTING = 10

_BASE64 = re.compile(r"[A-Za-z0-9+/\s]{16,}={0,2}\s*")
_ZLIB_HEADERS_IN_BASE64 = ("eJ", "eN", "eA", "eF")
_TESTS_FILENAME = "<tests>"
warnings.filterwarnings("ignore", module=_TESTS_FILENAME)  # Rows often have invalid escapes and the like.


class BadTests(Exception):
    """A row's tests cannot be used. The message calls them "they", since it follows the row's name."""


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return is_padding(value)


def is_list(value: Any) -> bool:
    """Return whether a value is a list, a tuple or a numpy array."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def as_plain_data(value: Any) -> Any:
    """Return a value without numpy's types, which pandas uses for lists."""
    value = from_array(value)
    if isinstance(value, Mapping):
        return {key: as_plain_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(as_plain_data, value))
    if isinstance(value, tuple):
        return tuple(map(as_plain_data, value))
    if not isinstance(value, str | int | float | set | frozenset | bytes | None):
        raise BadTests(f"they hold a {type(value).__name__}, which is not plain data")
    return value


def decode(value: Any) -> Any:
    """Undo any layers of JSON, base64, compression and pickling. Any other value is returned unchanged."""
    for _ in range(MAX_NESTING):
        if is_list(value):
            return list(value)
        if isinstance(value, bytes):
            value = _load_bytes(value)
            continue
        if not isinstance(value, str):
            return value
        text = value.lstrip("\ufeff \t\r\n")
        if text.startswith(("[", "{", '"')):
            parsed = parse_value(text, keep_text=True, parse_python_value=parse_printed)
            if parsed is not text:
                value = parsed
                continue
        if text.startswith(_ZLIB_HEADERS_IN_BASE64) and _BASE64.fullmatch(text):
            value = base64.b64decode(text)
            continue
        return value.removeprefix("\ufeff")
    return value


def parse_value(
    text: Any, keep_text: bool = False, parse_python_value: Callable[[str], Any] = parse_literal
) -> Any:
    """Parse JSON or a Python literal. Other text is an error, unless `keep_text` asks to have it back."""
    if not isinstance(text, str):
        return as_plain_data(text)
    parsers: tuple[Callable[[str], Any], ...] = (json.loads, parse_json, parse_python_value)
    for parse in parsers:
        with suppress(ValueError, TypeError, SyntaxError, MemoryError):
            return parse(text.strip())
    if keep_text:
        return text
    raise BadTests(f"the argument {excerpt(text, 60)} is not JSON")


def parse_json(text: str) -> Any:
    """Parse JSON whose integers may exceed Python's limit of 4,300 digits, as some contests' answers do."""
    return json.loads(text, parse_int=lambda digits: int(Decimal(digits)))


def _load_bytes(data: bytes) -> Any:
    """Return the JSON text or the pickled data that the bytes hold. They may be compressed."""
    try:
        if data.startswith(b"x"):  # This is the first byte of zlib's header.
            decompressor = zlib.decompressobj()
            data = decompressor.decompress(data, MAX_DECOMPRESSED_BYTES)
            if not decompressor.eof:
                limit = f"{MAX_DECOMPRESSED_BYTES >> 30} GiB"
                raise BadTests(f"they are cut short, or over {limit} once decompressed")
        if data.startswith((b"[", b"{")):
            return data.decode()
        return _DataUnpickler(io.BytesIO(data)).load()
    except BadTests:
        raise
    except Exception as error:
        raise BadTests(f"they cannot be decompressed and unpickled ({type(error).__name__})") from None


class _DataUnpickler(pickle._Unpickler):
    """Loads only plain data, so that a pickle cannot run code.

    The base is the pure-Python unpickler, because a few bytes can make the C one allocate any amount.
    """

    def find_class(self, module: str, name: str) -> Any:
        raise BadTests(f"their pickle names {excerpt(f'{module}.{name}', 60)}, and only data is loaded")

    def get_extension(self, code: int) -> None:
        self.find_class("extension", str(code))


def parse_statements(source: str) -> list[ast.stmt]:
    """Parse a row's Python source, or raise `BadTests`."""
    try:
        return parse_python(source, _TESTS_FILENAME).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BadTests(f"they are neither JSON nor Python ({error})") from None


def compile_statements(statements: list[ast.stmt]) -> CodeType:
    """Compile a row's statements, or raise `BadTests`. Asserts are kept even under `python -O`."""
    try:
        return compile(ast.Module(statements, []), _TESTS_FILENAME, "exec", dont_inherit=True, optimize=0)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BadTests(f"they are not valid Python ({error})") from None
