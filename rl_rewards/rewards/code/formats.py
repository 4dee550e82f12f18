"""Reading tests as the data sets store them."""

import base64
import io
import json
import pickle
import re
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any

from rl_rewards.errors import excerpt
from rl_rewards.plain import from_array
from rl_rewards.rewards.code.suites import BadTests, Kind, Suite
from rl_rewards.rewards.stored import is_padding
from rl_rewards.runtime.parsing import parse_literal

MAX_BYTES = 1 << 30  # of a row's tests, once decompressed
_MAX_WRAPPERS = 10
_BASE64 = re.compile(r"[A-Za-z0-9+/\s]{16,}={0,2}\s*")
_PYTEST = re.compile(r"^(?:(?:async )?def test|class Test|class \w+\([\w.]*TestCase\))", re.MULTILINE)
_FUNCTION_KEYS = ("fn_name", "func_name", "entry_point")

# Columns whose tests are added together. Their order is the order in which the tests run.
_SHARES = (
    *("public_tests", "private_tests", "official_tests", "generated_tests"),
    *("public_test_cases", "private_test_cases"),
)
# Columns that hold all of the tests, the likeliest first.
_WHOLES = (
    *("input_output", "verification_info", "tests", "test_cases", "test", "unit_tests"),
    *("functional", "pytest", "assert_case", "test_list", "reward_model", "ground_truth"),
)
TEST_COLUMNS = (*_SHARES, *_WHOLES, "inputs", "outputs")
COLUMNS = (
    *TEST_COLUMNS,
    # These say how to run them.
    *(*_FUNCTION_KEYS, "metadata", "language", "starter_code", "test_setup_code", "test_imports"),
    *("input_file", "output_file", "input_mode", "interaction_format", "generated_checker"),
)


def is_blank(value: Any) -> bool:
    return (not value or value.isspace()) if isinstance(value, str) else is_padding(value)


def read_suite(reference: Any, row: Mapping[str, Any]) -> Suite | None:
    """The tests in the reference, else those in the row's columns. None if neither holds anything."""
    in_columns = any(not is_blank(row.get(name)) for name in TEST_COLUMNS)
    try:
        if not is_blank(reference):
            if not in_columns:
                return _read(reference, row)
            # Beside a column of tests, a `solution` or an `answer` is most likely a program.
            with suppress(BadTests):
                if not isinstance(unpacked := _unpack(reference), str):
                    return _read(unpacked, row)
        return _read(row, {}) if in_columns else None
    except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
        raise BadTests(f"they are malformed ({type(error).__name__}: {excerpt(str(error), 100)})") from None


def _read(value: Any, details: Mapping[str, Any], depth: int = 0) -> Suite:
    """`details` are those of the wrappers around `value`."""
    if depth > _MAX_WRAPPERS:
        raise BadTests(f"they are inside more than {_MAX_WRAPPERS} wrappers")
    value = _unpack(value)
    if isinstance(value, Mapping):
        present = {key: item for key, item in value.items() if not is_blank(item)}
        return _read_object(present, {**details, **present}, depth + 1)
    if isinstance(value, str):
        return _source_suite([value], details)
    if not isinstance(value, list):
        raise BadTests(f"{excerpt(value, 60)} is not a list, an object or source code")
    if not value:
        raise BadTests("there are none")
    if all(isinstance(entry, str) for entry in value) and not value[0].lstrip().startswith("{"):
        return _source_suite(value, details)
    return _case_suite([_unpack(entry) for entry in value], details)


def _read_object(value: Mapping[str, Any], details: Mapping[str, Any], depth: int) -> Suite:
    if shares := [_unpack(value[name]) for name in _SHARES if name in value]:
        cases = [case for share in shares for case in (_rows(share) if isinstance(share, Mapping) else share)]
        suite = _read(cases, details, depth)
        is_code_contests = isinstance(shares[0], Mapping)
        return replace(suite, ignore_case=True, tolerance=1e-5) if is_code_contests else suite
    for name in _WHOLES:
        if name in value and _unpack(value[name]) != []:
            return _read(value[name], details, depth)
    if "inputs" in value and "outputs" in value:
        return _apps_suite(value, details)
    if "input" in value and "output" in value:
        return _case_suite(_rows(value) if _is_list(value["input"]) else [value], details)
    raise BadTests(f"none of the keys {excerpt(list(value), 120)} holds any")


def _rows(columns: Mapping[str, Any], keys: tuple[str, str] = ("input", "output")) -> list[dict[str, Any]]:
    inputs, outputs = (_unpack(columns[key]) for key in keys)
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        raise BadTests(f"'{keys[0]}' and '{keys[1]}' must be lists")
    if len(inputs) != len(outputs):
        raise BadTests(f"there are {len(inputs)} inputs but {len(outputs)} outputs")
    return [{"input": given, "output": wanted} for given, wanted in zip(inputs, outputs, strict=True)]


def _apps_suite(value: Mapping[str, Any], details: Mapping[str, Any]) -> Suite:
    if not (cases := _rows(value, ("inputs", "outputs"))):
        raise BadTests("there are none")
    if not _function(details):  # here a list holds lines, where elsewhere it holds alternatives
        cases = [{"input": case["input"], "output": _text(case["output"])} for case in cases]
    return _case_suite(cases, details)


def _case_suite(cases: list[Any], details: Mapping[str, Any]) -> Suite:
    for number, case in enumerate(cases, 1):
        if not isinstance(case, Mapping) or "input" not in case or "output" not in case:
            raise BadTests(f"test {number} has no 'input' and 'output': {excerpt(case, 80)}")
    form = str(cases[0].get("testtype") or cases[0].get("type") or "")
    function = "" if form.startswith("stdin") else _function(cases[0]) or _function(details)
    if form in ("functional", "function_call") and not function:
        if not (
            starter := re.search(r"^\s*def (\w+)\(self", details.get("starter_code") or "", re.MULTILINE)
        ):
            raise BadTests("they call a function, but no fn_name or func_name names it")
        function = starter[1]
    if function:
        return Suite(
            kind="calls", function=function, cases=_calls(cases, details), language=_language(details)
        )
    if details.get("interaction_format"):
        raise BadTests("the problem is interactive, which is not supported")
    files = ("input.txt", "output.txt") if details.get("input_mode") == "file" else ("", "")
    files = (_file(details, "input_file") or files[0], _file(details, "output_file") or files[1])
    pairs = tuple((_text(case["input"]), _alternatives(case["output"])) for case in cases)
    checker = _detail(details, "generated_checker")
    return Suite(kind="stdio", cases=pairs, files=files, checker=checker, language=_language(details))


def _calls(cases: list[Mapping[str, Any]], details: Mapping[str, Any]) -> tuple[tuple[Any, list[Any]], ...]:
    if all(isinstance(case["input"], str) for case in cases):  # one JSON argument a line
        lines = [[line for line in case["input"].split("\n") if line.strip()] for case in cases]
        outputs = [_literal(case["output"], or_itself=True) for case in cases]
        return tuple((list(map(_literal, given)), [out]) for given, out in zip(lines, outputs, strict=True))
    if not all(_is_list(case["input"]) for case in cases):
        raise BadTests("a call's input must be a list of arguments, or text with one on each line")
    inputs, outputs = ([_plain(case[key]) for case in cases] for key in ("input", "output"))
    # Codewars' outputs are each wrapped in a list, and LeetCode's are not.
    wrapped = all(isinstance(output, list) and len(output) == 1 for output in outputs)
    wrapped = wrapped and "class Solution" not in _detail(details, "starter_code")
    accepted = [[output[0], output] if wrapped else [output] for output in outputs]
    return tuple((list(map(_with_integer_keys, given)), a) for given, a in zip(inputs, accepted, strict=True))


def _source_suite(sources: list[str], details: Mapping[str, Any]) -> Suite:
    imports = _unpack(details.get("test_imports")) if not is_blank(details.get("test_imports")) else []
    lines = [imports] if isinstance(imports, str) else imports
    setup = "\n".join([*lines, _detail(details, "test_setup_code")])
    kind: Kind = "pytest" if any(map(_PYTEST.search, sources)) else "asserts"
    function = _function(details)
    return Suite(
        kind=kind, sources=tuple(sources), setup=setup, function=function, language=_language(details)
    )


def _detail(details: Mapping[str, Any], key: str) -> str:
    return "" if is_blank(details.get(key)) else str(details[key])


def _file(details: Mapping[str, Any], key: str) -> str:
    if (name := _detail(details, key)) and not re.fullmatch(r"\w[\w.-]{0,100}", name):
        raise BadTests(f"{key} must be a plain file name, not {excerpt(name, 60)}")
    return name


def _function(details: Mapping[str, Any]) -> str:
    metadata = _unpack(details.get("metadata"))
    places = (details, metadata) if isinstance(metadata, Mapping) else (details,)
    return next((name for place in places for key in _FUNCTION_KEYS if (name := _detail(place, key))), "")


def _language(details: Mapping[str, Any]) -> str:
    name = _detail(details, "language").strip().lower()
    return "python" if re.fullmatch(r"(py(thon|py)? ?3?)?", name) else {"c++": "cpp"}.get(name, name)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _plain(value: Any) -> Any:
    """Without numpy's types, which pandas gives for a list."""
    value = from_array(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if not isinstance(value, str | int | float | set | frozenset | bytes | None):
        raise BadTests(f"they hold a {type(value).__name__}, which is not plain data")
    return value


def _with_integer_keys(argument: Any) -> Any:
    """JSON turned them into strings, and APPS's harness turns them back."""
    if isinstance(argument, dict) and all(re.fullmatch(r"0|-?[1-9]\d*", str(key)) for key in argument):
        return {int(key): item for key, item in argument.items()}
    return argument


def _text(value: Any) -> str:
    if value is None or isinstance(value, Mapping):
        raise BadTests(f"an input or output must be text, not {excerpt(value, 60)}")
    if _is_list(value):
        return "".join(" ".join(map(_word, line if _is_list(line) else [line])) + "\n" for line in value)
    return _word(value).replace("\r\n", "\n")


def _word(value: Any) -> str:
    return str(Decimal(value) if type(value) is int else value)  # `str` has a limit on an integer's digits


def _alternatives(output: Any) -> list[str]:
    return (list(map(_text, output)) or [""]) if _is_list(output) else [_text(output)]


def _literal(text: Any, or_itself: bool = False) -> Any:
    if not isinstance(text, str):
        return _plain(text)
    parsers: tuple[Callable[[str], Any], ...] = (json.loads, _json_with_long_integers, parse_literal)
    for parse in parsers:
        with suppress(ValueError, TypeError, SyntaxError, MemoryError):
            return parse(text.strip())
    if or_itself:
        return text
    raise BadTests(f"the argument {excerpt(text, 60)} is not JSON")


def _json_with_long_integers(text: str) -> Any:
    """Python's `int` refuses more than 4,300 digits, and some contests' answers have more."""
    return json.loads(text, parse_int=lambda digits: int(Decimal(digits)))


def _unpack(value: Any) -> Any:
    """What JSON text, or base64 of a compressed pickle, stands for. Anything else is returned as it is."""
    for _ in range(_MAX_WRAPPERS):
        if _is_list(value):
            return list(value)
        if isinstance(value, bytes):
            value = _unpickle(value)
        elif not isinstance(value, str):
            break
        elif (text := value.lstrip("\ufeff \t\r\n")).startswith(("[", "{", '"')) and (
            parsed := _literal(text, or_itself=True)
        ) is not text:
            value = parsed
        elif text.startswith(("eJ", "eN", "eA", "eF")) and _BASE64.fullmatch(text):  # how zlib's data begins
            value = base64.b64decode(text)
        else:
            return value.removeprefix("\ufeff")
    return value


class _DataUnpickler(pickle._Unpickler):
    """The Python one: in C, a few bytes can ask for a memo of any size."""

    def find_class(self, module: str, name: str) -> Any:
        raise BadTests(f"their pickle names {excerpt(f'{module}.{name}', 60)}, and only data is loaded")

    def get_extension(self, code: int) -> None:
        self.find_class("extension", str(code))


def _unpickle(data: bytes) -> Any:
    try:
        if data.startswith(b"x"):
            decompressor = zlib.decompressobj()
            data = decompressor.decompress(data, MAX_BYTES)
            if not decompressor.eof:
                raise BadTests(f"they are cut short, or over {MAX_BYTES >> 30} GiB once decompressed")
        return data.decode() if data.startswith((b"[", b"{")) else _DataUnpickler(io.BytesIO(data)).load()
    except BadTests:
        raise
    except Exception as error:
        raise BadTests(f"they cannot be decompressed and unpickled ({type(error).__name__})") from None
