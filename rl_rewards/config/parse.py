"""Parsing a config file into plain data. A config may hold secrets, so no error message quotes a value."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from rl_rewards.data.files import UNDECODED_BYTE, open_text
from rl_rewards.errors import UsageError

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 64
MAX_VALUES = 100_000
MAX_SHOWN_CHARACTERS = 40  # A message shows this much of a key.

# An unquoted value that matches none of these is a string. So `no` is a word, and `010` is not octal.
_SCALAR_PATTERNS = {
    "bool": r"true|True|TRUE|false|False|FALSE",
    "null": r"~|null|Null|NULL|",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",  # "1.5", ".5" or "1e-3"
    "merge": r"<<",
}
# The parser reports these mistakes only at a later line, so the message points back to them.
_EARLIER_MISTAKES = {
    "(^ *|:)\xa0": "has a no-break space: type a plain one",
    r"^[ \t]*(//|/\*)": "looks like a comment: start it with #",
}


def parse_config(path: Path) -> Any:
    """Return the data in a YAML or JSON file."""
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"{path} is over {MAX_CHARACTERS:,} characters. Is it data rather than a config?")
    bad_byte = UNDECODED_BYTE.search(text)
    if bad_byte:
        line = _line_number(text, bad_byte.start())
        raise UsageError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.")
    try:
        data = _parse_json_or_yaml(text)
    except RecursionError:
        raise UsageError(f"{path} is nested more than {MAX_DEPTH} levels deep") from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, text, error) from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{path} is not YAML or JSON: {error}") from None
    _check_size(data, path)
    return data


def redact(word: object) -> str:
    """Shorten a key or a type for a message. A mistyped key, such as `url:http://...`, holds a value too."""
    return re.sub(r"(?s)([\s:=?@]).+", r"\1...", str(word))[:MAX_SHOWN_CHARACTERS]


def _parse_json_or_yaml(text: str) -> Any:
    try:
        # JSON is nearly a subset of YAML, but it may be indented with tabs.
        return json.loads(text, object_pairs_hook=_dict_with_unique_keys)
    except json.JSONDecodeError:
        pass
    return yaml.load(text, _Loader)


def _dict_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"'{redact(key)}' is given twice")
        mapping[key] = value
    return mapping


class _Loader(yaml.SafeLoader):
    """A loader that refuses a repeated key, and reads unquoted values by `_SCALAR_PATTERNS`."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"'{redact(key.value)}' is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in _SCALAR_PATTERNS.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def _syntax_error(path: Path, text: str, error: yaml.MarkedYAMLError) -> UsageError:
    """Reword the parser's error, whose own text quotes the line."""
    mark = error.problem_mark
    place = f"{path}, line {mark.line + 1}, column {mark.column + 1}" if mark else path
    # A password that starts with * or ! is read as an alias or a tag, and the parser quotes its name.
    advice = ". Put quotes round a value that starts with * or !"
    problem = re.sub(r"(alias|tag|tag handle) ['\"].*", rf"\1{advice}", error.problem or "")
    hint = _hint(text, mark.index if mark else 0)
    return UsageError(f"{place}: {problem}. {hint}" if hint else f"{place}: {problem}")


def _hint(text: str, position: int) -> str | None:
    """Return the fix, if the error at `position` comes from a common mistake."""
    if text.startswith("\t", position):
        return "Indent with spaces, not tabs."
    if text.startswith("```", position):
        return "Remove the lines of ``` round the config."
    if text[position - 1 : position + 1] == "${":
        return 'Inside { } or [ ], put quotes round "${VARIABLE}".'
    for pattern, advice in _EARLIER_MISTAKES.items():
        mistake = re.search(pattern, text[:position], re.MULTILINE)
        if mistake:
            return f"Line {_line_number(text, mistake.start())} {advice}."
    return None


def _line_number(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _check_size(data: Any, path: Path) -> None:
    """Raise if the data is too deep or too large. With aliases, a short file can describe an endless tree."""
    pending = [(data, 1)]
    count = 0
    while pending:
        count += 1
        if count > MAX_VALUES:
            raise UsageError(f"{path} holds more than {MAX_VALUES:,} values")
        value, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise UsageError(f"{path} is nested more than {MAX_DEPTH} levels deep")
        if isinstance(value, dict | list):
            entries = value.values() if isinstance(value, dict) else value
            pending += [(entry, depth + 1) for entry in entries]
