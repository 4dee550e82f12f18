"""Reading a row's tests, in any of the forms in which data sets store them, as a `Suite`.

The tests may be nested in objects, JSON text and compressed pickles. Any of the objects around them may hold
fields that say how to run them, such as `fn_name`. The functions here pass those fields on as `context`.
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
from dataclasses import dataclass, replace
from decimal import Decimal
from types import CodeType
from typing import Any, Literal

from rl_rewards.errors import excerpt
from rl_rewards.plain import from_array
from rl_rewards.rewards.stored import is_padding
from rl_rewards.runtime.parsing import parse_literal, parse_python

MAX_DECOMPRESSED_BYTES = 1 << 30
_MAX_NESTING = 10

# Each of these columns holds a part of the tests. The parts run in this order.
_PART_COLUMNS = (
    *("public_tests", "private_tests", "official_tests", "generated_tests"),
    *("public_test_cases", "private_test_cases"),
)
# Each of these columns holds all of the tests. The first one that has any is used.
_WHOLE_COLUMNS = (
    *("input_output", "verification_info", "tests", "test_cases", "test", "unit_tests"),
    *("functional", "pytest", "assert_case", "test_list", "reward_model", "ground_truth"),
)
_FUNCTION_COLUMNS = ("fn_name", "func_name", "entry_point")
# These columns say how to run the tests.
_CONTEXT_COLUMNS = (
    *(*_FUNCTION_COLUMNS, "metadata", "language", "starter_code", "test_setup_code", "test_imports"),
    *("input_file", "output_file", "input_mode", "interaction_format", "generated_checker"),
)
TEST_COLUMNS = (*_PART_COLUMNS, *_WHOLE_COLUMNS, "inputs", "outputs")
COLUMNS = (*TEST_COLUMNS, *_CONTEXT_COLUMNS)

_BASE64 = re.compile(r"[A-Za-z0-9+/\s]{16,}={0,2}\s*")
_ZLIB_HEADERS_IN_BASE64 = ("eJ", "eN", "eA", "eF")
# Matches a line that starts like "def test_add", "class TestAdd" or "class Cases(unittest.TestCase)".
_PYTEST_TEST = re.compile(r"^(?:(?:async )?def test|class Test|class \w+\([\w.]*TestCase\))", re.MULTILINE)

_TESTS_FILENAME = "<tests>"
warnings.filterwarnings("ignore", module=_TESTS_FILENAME)  # Rows often have invalid escapes and the like.


class BadTests(Exception):
    """A row's tests cannot be used. The message calls them "they", since it follows the row's name."""


@dataclass(frozen=True, kw_only=True)
class Suite:
    """A row's tests, in one of the four kinds to which all the stored forms reduce."""

    kind: Literal["stdio", "calls", "asserts", "pytest"]
    language: str = "python"
    function: str = ""  # The function to call, or the entry point for a `check` function.

    # For stdio and calls:
    cases: tuple[tuple[Any, list[Any]], ...] = ()  # Each test's text or arguments, and its accepted answers.
    files: tuple[str, str] = ("", "")  # The files that stand in for standard input and output, if any.
    checker: str = ""  # The source of the row's own checker.
    ignore_case: bool = False
    tolerance: float = 1e-6

    # For asserts and pytest, as source code:
    setup: str = ""
    sources: tuple[str, ...] = ()


def read_suite(reference: Any, row: Mapping[str, Any]) -> Suite | None:
    """Return the tests in the reference, or else those in the row's columns. Return None if all are blank."""
    has_test_column = any(not _is_blank(row.get(name)) for name in TEST_COLUMNS)
    try:
        if not has_test_column:
            return None if _is_blank(reference) else _read_any(reference, row)
        if not _is_blank(reference):
            # Beside a column of tests, a reference that is plain text is most likely a model solution.
            with suppress(BadTests):
                decoded = _decode(reference)
                if not isinstance(decoded, str):
                    return _read_any(decoded, row)
        return _read_any(row, {})
    except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
        raise BadTests(f"they are malformed ({type(error).__name__}: {excerpt(str(error), 100)})") from None


def _read_any(value: Any, context: Mapping[str, Any], depth: int = 0) -> Suite:
    """Read tests from an object, from source code, or from a list of sources or of cases."""
    if depth > _MAX_NESTING:
        raise BadTests(f"they are inside more than {_MAX_NESTING} wrappers")
    value = _decode(value)
    if isinstance(value, Mapping):
        fields = {key: item for key, item in value.items() if not _is_blank(item)}
        return _read_object(fields, {**context, **fields}, depth + 1)
    if isinstance(value, str):
        return _read_sources([value], context)
    if not isinstance(value, list):
        raise BadTests(f"{excerpt(value, 60)} is not a list, an object or source code")
    if not value:
        raise BadTests("there are none")
    if all(isinstance(entry, str) for entry in value) and not value[0].lstrip().startswith("{"):
        return _read_sources(value, context)
    return _read_cases([_decode(entry) for entry in value], context)


def _read_object(fields: Mapping[str, Any], context: Mapping[str, Any], depth: int) -> Suite:
    parts = [_decode(fields[name]) for name in _PART_COLUMNS if name in fields]
    if parts:
        cases: list[Any] = []
        for part in parts:
            cases.extend(_zip_cases(part) if isinstance(part, Mapping) else part)
        suite = _read_any(cases, context, depth)
        is_code_contests = isinstance(parts[0], Mapping)
        return replace(suite, ignore_case=True, tolerance=1e-5) if is_code_contests else suite

    for name in _WHOLE_COLUMNS:
        if name in fields and _decode(fields[name]) != []:
            return _read_any(fields[name], context, depth)

    if "inputs" in fields and "outputs" in fields:  # This is the form that APPS has.
        cases = _zip_cases(fields, "inputs", "outputs")
        if not cases:
            raise BadTests("there are none")
        if not _function_name(context):
            # In this form, an output that is a list holds lines. In the other forms it holds alternatives.
            for case in cases:
                case["output"] = _as_text(case["output"])
        return _read_cases(cases, context)

    if "input" in fields and "output" in fields:
        return _read_cases(_zip_cases(fields) if _is_list(fields["input"]) else [fields], context)
    raise BadTests(f"none of the keys {excerpt(list(fields), 120)} holds any")


def _zip_cases(
    fields: Mapping[str, Any], input_key: str = "input", output_key: str = "output"
) -> list[dict[str, Any]]:
    """Turn a list of inputs and a list of outputs into a list of cases."""
    inputs = _decode(fields[input_key])
    outputs = _decode(fields[output_key])
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        raise BadTests(f"'{input_key}' and '{output_key}' must be lists")
    if len(inputs) != len(outputs):
        raise BadTests(f"there are {len(inputs)} inputs but {len(outputs)} outputs")
    return [{"input": given, "output": expected} for given, expected in zip(inputs, outputs, strict=True)]


def _read_sources(sources: list[str], context: Mapping[str, Any]) -> Suite:
    """Read tests that are source code: asserts, or a pytest file."""
    imports: list[str] = []
    if not _is_blank(context.get("test_imports")):
        decoded = _decode(context["test_imports"])
        imports = [decoded] if isinstance(decoded, str) else decoded
    return Suite(
        kind="pytest" if any(map(_PYTEST_TEST.search, sources)) else "asserts",
        sources=tuple(sources),
        setup="\n".join([*imports, _text_field(context, "test_setup_code")]),
        function=_function_name(context),
        language=_language(context),
    )


def _read_cases(cases: list[Any], context: Mapping[str, Any]) -> Suite:
    """Read tests that each have an `input` and an `output`: function calls, or runs on standard input."""
    for number, case in enumerate(cases, 1):
        if not isinstance(case, Mapping) or "input" not in case or "output" not in case:
            raise BadTests(f"test {number} has no 'input' and 'output': {excerpt(case, 80)}")
    function = _called_function(cases[0], context)
    if function:
        calls = tuple(_read_calls(cases, context))
        return Suite(kind="calls", function=function, cases=calls, language=_language(context))

    if context.get("interaction_format"):
        raise BadTests("the problem is interactive, which is not supported")
    input_file = _file_name(context, "input_file")
    output_file = _file_name(context, "output_file")
    if context.get("input_mode") == "file":
        input_file = input_file or "input.txt"
        output_file = output_file or "output.txt"
    return Suite(
        kind="stdio",
        cases=tuple((_as_text(case["input"]), _accepted_outputs(case["output"])) for case in cases),
        files=(input_file, output_file),
        checker=_text_field(context, "generated_checker"),
        language=_language(context),
    )


# Function calls


def _called_function(first_case: Mapping[str, Any], context: Mapping[str, Any]) -> str:
    """Return the name of the function that the cases call, or "" if they use standard input."""
    test_type = str(first_case.get("testtype") or first_case.get("type") or "")
    if test_type.startswith("stdin"):
        return ""
    function = _function_name(first_case) or _function_name(context)
    if function or test_type not in ("functional", "function_call"):
        return function
    method = re.search(r"^\s*def (\w+)\(self", context.get("starter_code") or "", re.MULTILINE)
    if not method:
        raise BadTests("they call a function, but no fn_name or func_name names it")
    return method[1]


def _read_calls(cases: list[Mapping[str, Any]], context: Mapping[str, Any]) -> list[tuple[Any, list[Any]]]:
    """Return each call's arguments and its accepted results."""
    calls = []
    if all(isinstance(case["input"], str) for case in cases):  # Each line holds one argument as JSON.
        results = [_parse_value(case["output"], keep_text=True) for case in cases]
        for case, result in zip(cases, results, strict=True):
            arguments = [_parse_value(line) for line in case["input"].split("\n") if line.strip()]
            calls.append((arguments, [result]))
        return calls

    if not all(_is_list(case["input"]) for case in cases):
        raise BadTests("a call's input must be a list of arguments, or text with one on each line")
    inputs = [_as_plain_data(case["input"]) for case in cases]
    results = [_as_plain_data(case["output"]) for case in cases]
    # Codewars wraps each result in a list. LeetCode, whose starter code has a Solution class, does not.
    all_single = all(isinstance(result, list) and len(result) == 1 for result in results)
    may_be_wrapped = all_single and "class Solution" not in _text_field(context, "starter_code")
    for arguments, result in zip(inputs, results, strict=True):
        accepted = [result[0], result] if may_be_wrapped else [result]
        calls.append(([_restore_integer_keys(argument) for argument in arguments], accepted))
    return calls


def _as_plain_data(value: Any) -> Any:
    """Return a value without numpy's types, which pandas uses for lists."""
    value = from_array(value)
    if isinstance(value, Mapping):
        return {key: _as_plain_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_plain_data, value))
    if isinstance(value, tuple):
        return tuple(map(_as_plain_data, value))
    if not isinstance(value, str | int | float | set | frozenset | bytes | None):
        raise BadTests(f"they hold a {type(value).__name__}, which is not plain data")
    return value


def _restore_integer_keys(argument: Any) -> Any:
    """Turn a dict's keys back into integers if JSON made strings of them, as APPS's harness does."""
    if isinstance(argument, dict) and all(re.fullmatch(r"0|-?[1-9]\d*", str(key)) for key in argument):
        return {int(key): item for key, item in argument.items()}
    return argument


# Standard input and output


def _accepted_outputs(output: Any) -> list[str]:
    if not _is_list(output):
        return [_as_text(output)]
    return [_as_text(alternative) for alternative in output] or [""]


def _as_text(value: Any) -> str:
    """Return an input or an output as text. A list holds lines, and a list inside it holds words."""
    if value is None or isinstance(value, Mapping):
        raise BadTests(f"an input or output must be text, not {excerpt(value, 60)}")
    if not _is_list(value):
        return _to_string(value).replace("\r\n", "\n")
    lines = []
    for line in value:
        words = line if _is_list(line) else [line]
        lines.append(" ".join(map(_to_string, words)) + "\n")
    return "".join(lines)


def _to_string(value: Any) -> str:
    """Return `str(value)`, even for an integer with more digits than `str` allows."""
    return str(Decimal(value) if type(value) is int else value)


# Fields of the context


def _text_field(context: Mapping[str, Any], key: str) -> str:
    return "" if _is_blank(context.get(key)) else str(context[key])


def _file_name(context: Mapping[str, Any], key: str) -> str:
    name = _text_field(context, key)
    if name and not re.fullmatch(r"\w[\w.-]{0,100}", name):
        raise BadTests(f"{key} must be a plain file name, not {excerpt(name, 60)}")
    return name


def _function_name(context: Mapping[str, Any]) -> str:
    """Return the function that the context or its `metadata` names, or "" if neither names one."""
    metadata = _decode(context.get("metadata"))
    places = [context, metadata] if isinstance(metadata, Mapping) else [context]
    for place in places:
        for key in _FUNCTION_COLUMNS:
            name = _text_field(place, key)
            if name:
                return name
    return ""


def _language(context: Mapping[str, Any]) -> str:
    name = _text_field(context, "language").strip().lower()
    if re.fullmatch(r"(py(thon|py)? ?3?)?", name):  # Matches "", "py", "python 3" and "pypy3".
        return "python"
    return "cpp" if name == "c++" else name


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return is_padding(value)


def _is_list(value: Any) -> bool:
    """Return whether a value is a list, a tuple or a numpy array."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


# Decoding and parsing


def _decode(value: Any) -> Any:
    """Undo any layers of JSON, base64, compression and pickling. Any other value is returned unchanged."""
    for _ in range(_MAX_NESTING):
        if _is_list(value):
            return list(value)
        if isinstance(value, bytes):
            value = _load_bytes(value)
            continue
        if not isinstance(value, str):
            return value
        text = value.lstrip("\ufeff \t\r\n")
        if text.startswith(("[", "{", '"')):
            parsed = _parse_value(text, keep_text=True)
            if parsed is not text:
                value = parsed
                continue
        if text.startswith(_ZLIB_HEADERS_IN_BASE64) and _BASE64.fullmatch(text):
            value = base64.b64decode(text)
            continue
        return value.removeprefix("\ufeff")
    return value


def _parse_value(text: Any, keep_text: bool = False) -> Any:
    """Parse JSON or a Python literal. Other text is an error, unless `keep_text` asks to have it back."""
    if not isinstance(text, str):
        return _as_plain_data(text)
    parsers: tuple[Callable[[str], Any], ...] = (json.loads, _parse_json_with_long_integers, parse_literal)
    for parse in parsers:
        with suppress(ValueError, TypeError, SyntaxError, MemoryError):
            return parse(text.strip())
    if keep_text:
        return text
    raise BadTests(f"the argument {excerpt(text, 60)} is not JSON")


def _parse_json_with_long_integers(text: str) -> Any:
    """Parse JSON whose integers exceed Python's limit of 4,300 digits, as some contests' answers do."""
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
