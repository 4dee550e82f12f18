"""Reading a row's tests, in any of the forms in which data sets store them, as a `Suite`.

The tests may be nested in objects, JSON text and compressed pickles. Any of the objects around them may hold
fields that say how to run them, such as `fn_name`. The functions here pass those fields on as `context`.
"""

import ast
import marshal
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Literal

from rl_rewards.errors import excerpt
from rl_rewards.rewards.code.inside.answers import DEFAULT_TOLERANCE
from rl_rewards.rewards.code.stored_tests import (
    MAX_NESTING,
    BadTests,
    as_plain_data,
    decode,
    is_blank,
    is_list,
    parse_statements,
    parse_value,
)
from rl_rewards.rewards.code.text import dedent

# Each of these columns holds a part of the tests. The parts run in this order.
_PART_COLUMNS = (
    *("public_tests", "private_tests", "official_tests", "generated_tests"),
    *("public_test_cases", "private_test_cases"),
)
# Each of these columns holds whole tests. If a row has several, all of them run.
_WHOLE_COLUMNS = (
    *("input_output", "verification_info", "tests", "test_cases", "test", "test_code", "unit_tests"),
    *(
        "verifier_metadata",
        "functional",
        "pytest",
        "assert_case",
        "test_list",
        "reward_model",
        "ground_truth",
    ),
)
_FUNCTION_COLUMNS = ("fn_name", "func_name", "entry_point")
# These columns say how to run the tests.
_CONTEXT_COLUMNS = (
    *(
        *_FUNCTION_COLUMNS,
        "metadata",
        "labels",
        "language",
        "starter_code",
        "test_setup_code",
        "test_imports",
    ),
    *("input_file", "output_file", "input_mode", "interaction_format", "generated_checker"),
)
TEST_COLUMNS = (*_PART_COLUMNS, *_WHOLE_COLUMNS, "inputs", "outputs")
COLUMNS = (*TEST_COLUMNS, *_CONTEXT_COLUMNS)

# It says where the tests are: only in the reference, in the reference if that holds any, or anywhere.
Choice = Literal["reference", "reference first", "all"]

_TEST_DEFINITION = re.compile(r"^(?:async )?(?:def|class) ((?:test|Test|check)\w*)", re.MULTILINE)
# Matches a line that starts like "def test_add", "class TestAdd" or "class Cases(unittest.TestCase)".
_PYTEST_TEST = re.compile(r"^(?:(?:async )?def test|class Test|class \w+\([\w.]*TestCase\))", re.MULTILINE)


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
    tolerance: float = DEFAULT_TOLERANCE

    # For asserts and pytest, as source code:
    setup: str = ""
    sources: tuple[str, ...] = ()


def read_suite(reference: Any, row: Mapping[str, Any], choice: Choice = "all") -> Suite | None:
    """Return the row's tests, or None if they are blank."""
    try:
        fields = {key: item for key, item in row.items() if not is_blank(item)}
        if choice == "reference" or not any(_holds_tests(fields, name) for name in TEST_COLUMNS):
            return None if is_blank(reference) else _read_any(reference, fields)
        from_reference = _tests_in_reference(reference, fields)
        if from_reference and choice == "reference first":
            return from_reference
        suites = {"the reference": from_reference} if from_reference else {}
        return _merge(suites | _read_columns(fields, fields, depth=1))
    except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
        raise BadTests(f"they are malformed ({type(error).__name__}: {excerpt(str(error), 100)})") from None


def _tests_in_reference(reference: Any, row: Mapping[str, Any]) -> Suite | None:
    """Beside a column of tests, the reference may be more tests, or else an answer or a model solution."""
    try:
        suite = _read_any(reference, row)
        statements = [node for source in suite.sources for node in parse_statements(dedent(source))]
    except BadTests:
        return None
    if not suite.sources:
        return suite
    defined = [node.name for node in statements if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    own = {name for name in defined if not name.lower().startswith("test") and name != "check"}
    source = "\n".join(suite.sources)
    other_tests = " ".join(str(row[name]) for name in (*_WHOLE_COLUMNS, *_FUNCTION_COLUMNS) if name in row)
    is_solution = own.intersection(re.findall(r"\w+", other_tests)) or re.search(
        r"\binput\(|\bstdin\b", source
    )
    is_copy = source in (row.get(name) for name in _WHOLE_COLUMNS if isinstance(row.get(name), str))
    has_checks = re.search(r"\bassert|\braises\b", source)
    return suite if has_checks and (is_copy or not is_solution) else None


def _merge(suites: Mapping[str, Suite]) -> Suite:
    """Join the tests of several columns, which are the keys. A test that is repeated runs once."""
    if not suites:
        raise BadTests("there are none")
    (first_name, merged), *others = suites.items()
    for name, suite in others:
        if suite == merged:
            continue
        sources = _join_sources(merged.sources, suite.sources)
        # In one file, a later definition would replace an earlier test of the same name.
        definitions = _TEST_DEFINITION.findall("\n".join(sources))
        if _how_it_runs(suite) != _how_it_runs(merged) or len(set(definitions)) < len(definitions):
            raise BadTests(
                f"{first_name} and {name} both hold tests, which cannot run together. "
                "Name the one to run with reference_column"
            )
        known = set(map(_case_key, merged.cases))
        new_cases = [case for case in suite.cases if _case_key(case) not in known]
        merged = replace(merged, sources=sources, cases=(*merged.cases, *new_cases))
    return merged


def _join_sources(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
    """Return one script, so that each of its statements counts as a test."""
    longer, shorter = sorted((first, second), key=lambda sources: -sum(map(len, sources)))
    script = "\n".join(dedent(source).strip("\n") for source in longer)
    added = [text for source in shorter if f"\n{(text := dedent(source).strip())}\n" not in f"\n{script}\n"]
    return ("\n".join([script, *added]),) if first or second else ()


def _how_it_runs(suite: Suite) -> tuple[Any, ...]:
    return suite.kind, suite.language, suite.function, suite.files, suite.checker, suite.setup


def _case_key(case: Any) -> bytes:
    return marshal.dumps(case, 2)  # `repr` refuses a very long integer, and later versions vary.


def _read_any(value: Any, context: Mapping[str, Any], depth: int = 0) -> Suite:
    """Read tests from an object, from source code, or from a list of sources or of cases."""
    if depth > MAX_NESTING:
        raise BadTests(f"they are inside more than {MAX_NESTING} wrappers")
    value = decode(value)
    if isinstance(value, Mapping):
        fields = {key: item for key, item in value.items() if not is_blank(item)}
        if not any(name in fields for name in (*TEST_COLUMNS, "input", "code")):
            raise BadTests(f"none of the keys {excerpt(list(fields), 120)} holds any")
        return _merge(_read_columns(fields, {**context, **fields}, depth + 1))
    if isinstance(value, str):
        return _read_sources([value], context)
    if not isinstance(value, list):
        raise BadTests(f"{excerpt(value, 60)} is not a list, an object or source code")
    if not value:
        raise BadTests("there are none")
    if all(isinstance(entry, str) for entry in value) and not value[0].lstrip().startswith("{"):
        return _read_sources(value, context)
    return _read_cases([decode(entry) for entry in value], context)


def _holds_tests(fields: Mapping[str, Any], name: str) -> bool:
    if name not in fields:
        return False
    value = fields[name]
    if name in ("reward_model", "verifier_metadata"):  # These hold other things too.
        inner = decode(value)
        return isinstance(inner, Mapping) and any(not is_blank(inner.get(key)) for key in TEST_COLUMNS)
    return True


def _read_columns(fields: Mapping[str, Any], context: Mapping[str, Any], depth: int) -> dict[str, Suite]:
    """Return the tests of each column or key that has any."""
    suites = {}
    parts = {name: decode(fields[name]) for name in _PART_COLUMNS if name in fields}
    cases = [
        case for part in parts.values() for case in (_zip_cases(part) if isinstance(part, Mapping) else part)
    ]
    if cases:
        suite = _read_any(cases, context, depth)
        is_code_contests = any(isinstance(part, Mapping) for part in parts.values())
        suites[next(iter(parts))] = (
            replace(suite, ignore_case=True, tolerance=1e-5) if is_code_contests else suite
        )

    for name in _WHOLE_COLUMNS:
        if _holds_tests(fields, name) and (value := decode(fields[name])) != []:
            # LeetCodeDataset repeats its `test` for people to read, as a list where APPS has an object.
            is_listing = name == "input_output" and isinstance(value, list)
            if not (is_listing and "test" in fields and "entry_point" in fields):
                suites[name] = _read_any(value, context, depth)

    # Beside verl's `assert_case`, these two only pad the row.
    if "inputs" in fields and "outputs" in fields and "assert_case" not in fields:
        suites["inputs"] = _read_apps(fields, context)
    if suites:
        return suites

    if "input" in fields and "output" in fields:
        return {"input": _read_cases(_zip_cases(fields) if is_list(fields["input"]) else [fields], context)}
    if "code" in fields:  # This is the form that SandboxFusion has.
        if fields.get("asset"):
            raise BadTests("they come with files, which is not supported")
        return {"code": _read_sources([fields["code"]], context)}
    return {}


def _read_apps(fields: Mapping[str, Any], context: Mapping[str, Any]) -> Suite:
    cases = _zip_cases(fields, "inputs", "outputs")
    if not cases:
        raise BadTests("there are none")
    if not _function_name(context):
        # In this form, an output that is a list holds lines. In the other forms it holds alternatives.
        for case in cases:
            case["output"] = _as_text(case["output"])
    return _read_cases(cases, context)


def _zip_cases(
    fields: Mapping[str, Any], input_key: str = "input", output_key: str = "output"
) -> list[dict[str, Any]]:
    """Turn a list of inputs and a list of outputs into a list of cases."""
    inputs = decode(fields[input_key])
    outputs = decode(fields[output_key])
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        raise BadTests(f"'{input_key}' and '{output_key}' must be lists")
    if len(inputs) != len(outputs):
        raise BadTests(f"there are {len(inputs)} inputs but {len(outputs)} outputs")
    return [{"input": given, "output": expected} for given, expected in zip(inputs, outputs, strict=True)]


def _read_sources(sources: list[str], context: Mapping[str, Any]) -> Suite:
    """Read tests that are source code: asserts, or a pytest file."""
    context = {**_labels(context), **context}
    if _language(context) != "python":
        raise BadTests(f"in {_language(context)}, only standard input and output can be tested")
    imports: list[str] = []
    if not is_blank(context.get("test_imports")):
        decoded = decode(context["test_imports"])
        imports = [decoded] if isinstance(decoded, str) else decoded
    return Suite(
        kind="pytest" if any(map(_PYTEST_TEST.search, sources)) else "asserts",
        sources=tuple(sources),
        setup="\n".join([*imports, _text_field(context, "test_setup_code")]),
        function=_function_name(context),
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
        results = [parse_value(case["output"], keep_text=True) for case in cases]
        for case, result in zip(cases, results, strict=True):
            arguments = [parse_value(line) for line in case["input"].split("\n") if line.strip()]
            calls.append((arguments, [result]))
        return calls

    if not all(is_list(case["input"]) for case in cases):
        raise BadTests("a call's input must be a list of arguments, or text with one on each line")
    inputs = [as_plain_data(case["input"]) for case in cases]
    results = [as_plain_data(case["output"]) for case in cases]
    # Codewars wraps each result in a list. LeetCode, whose starter code has a Solution class, does not.
    all_single = all(isinstance(result, list) and len(result) == 1 for result in results)
    may_be_wrapped = all_single and "class Solution" not in _text_field(context, "starter_code")
    for arguments, result in zip(inputs, results, strict=True):
        accepted = [result[0], result] if may_be_wrapped else [result]
        calls.append(([_restore_integer_keys(argument) for argument in arguments], accepted))
    return calls


def _restore_integer_keys(argument: Any) -> Any:
    """Turn a dict's keys back into integers if JSON made strings of them, as APPS's harness does."""
    if isinstance(argument, dict) and all(re.fullmatch(r"0|-?[1-9]\d*", str(key)) for key in argument):
        return {int(key): item for key, item in argument.items()}
    return argument


# Standard input and output


def _accepted_outputs(output: Any) -> list[str]:
    if not is_list(output):
        return [_as_text(output)]
    return [_as_text(alternative) for alternative in output] or [""]


def _as_text(value: Any) -> str:
    """Return an input or an output as text. A list holds lines, and a list inside it holds words."""
    if isinstance(value, Mapping) and len(value) == 1:  # SandboxFusion names the stream.
        value = value.get("stdin", value.get("stdout", value))
    if value is None or isinstance(value, Mapping):
        raise BadTests(f"an input or output must be text, not {excerpt(value, 60)}")
    if not is_list(value):
        return _to_string(value).replace("\r\n", "\n")
    lines = []
    for line in value:
        words = line if is_list(line) else [line]
        lines.append(" ".join(map(_to_string, words)) + "\n")
    return "".join(lines)


def _to_string(value: Any) -> str:
    """Return `str(value)`, even for an integer with more digits than `str` allows."""
    return str(Decimal(value) if type(value) is int else value)


# Fields of the context


def _text_field(context: Mapping[str, Any], key: str) -> str:
    return "" if is_blank(context.get(key)) else str(context[key])


def _file_name(context: Mapping[str, Any], key: str) -> str:
    name = _text_field(context, key)
    if name and not re.fullmatch(r"\w[\w.-]{0,100}", name):
        raise BadTests(f"{key} must be a plain file name, not {excerpt(name, 60)}")
    return name


def _labels(context: Mapping[str, Any]) -> Mapping[str, Any]:
    """SandboxFusion keeps the fields that say how to run the tests in `labels`."""
    labels = decode(context.get("labels"))
    return labels if isinstance(labels, Mapping) else {}


def _function_name(context: Mapping[str, Any]) -> str:
    """Return the function that the context or its `metadata` names, or "" if neither names one."""
    metadata = decode(context.get("metadata"))
    places = [context, metadata] if isinstance(metadata, Mapping) else [context]
    for place in places:
        for key in _FUNCTION_COLUMNS:
            name = _text_field(place, key)
            if name:
                return name
    return ""


def _language(context: Mapping[str, Any]) -> str:
    labels = _labels(context)
    named = _text_field(context, "language") or labels.get("programming_language") or labels.get("language")
    name = str(named or "").strip().lower()
    if re.fullmatch(r"(py(thon|py)? ?3?)?", name):  # Matches "", "py", "python 3" and "pypy3".
        return "python"
    return "cpp" if name == "c++" else name
