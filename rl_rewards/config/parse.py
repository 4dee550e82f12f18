"""From a config file to plain data."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rl_rewards.data.encoding import UNDECODED_BYTE, open_text
from rl_rewards.errors import UsageError

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 64
MAX_VALUES = 100_000

_LONGEST_SHOWN = 40
_TAG = "tag:yaml.org,2002:"
# Slips that the parser trips over only on a later line.
_PASTED = {
    "(^ *|:)\xa0": "has a no-break space: type a plain one",
    r"^[ \t]*(//|/\*)": "looks like a comment: start it with #",
}


class _Loader(yaml.SafeLoader):
    """YAML as people mean it: `yes` and `no` are words, `010` is not octal, a repeated key is an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"'{shown(key.value)}' is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {}
for _name, _pattern in {
    "bool": r"true|True|TRUE|false|False|FALSE",
    "null": r"~|null|Null|NULL|",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(f"(?:{_pattern})$"), None)


def parse_config(path: Path) -> Any:
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"{path} is over {MAX_CHARACTERS:,} characters. Is it data rather than a config?")
    if bad := UNDECODED_BYTE.search(text):
        raise UsageError(
            f"{path}, line {_line_at(text, bad.start())}: this is not UTF-8. Save the file as UTF-8."
        )
    try:
        data = _parse(text)
    except RecursionError:
        raise UsageError(f"{path} is nested more than {MAX_DEPTH} levels deep") from None
    except yaml.MarkedYAMLError as error:
        # Not the parser's own text, which quotes the line: that may hold a secret.
        mark = error.problem_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise UsageError(f"{path}{place}: {_problem(error)}{_hint(text, error)}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{path} is not YAML or JSON: {error}") from None
    _check_size(data, path)
    return data


def shown(word: object) -> str:
    """A key or a type as messages show it. After a slip such as `url:http://...`, it holds a value too."""
    return re.sub(r"(?s)([\s:=?@]).+", r"\1...", str(word))[:_LONGEST_SHOWN]


def _problem(error: yaml.MarkedYAMLError) -> str:
    """A password that starts with * or ! is read as an alias or a tag, and the parser quotes those."""
    advice = ". Put quotes round a value that starts with * or !"
    return re.sub(r"(alias|tag|tag handle) ['\"].*", rf"\1{advice}", error.problem or "")


def _parse(text: str) -> Any:
    with suppress(json.JSONDecodeError):  # JSON is nearly YAML, but may be indented with tabs
        return json.loads(text, object_pairs_hook=_unique_keys)
    return yaml.load(text, _Loader)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"'{shown(key)}' is given twice")
        mapping[key] = value
    return mapping


def _hint(text: str, error: yaml.MarkedYAMLError) -> str:
    at = error.problem_mark.index if error.problem_mark else 0
    if text[at : at + 1] == "\t":
        return ". Indent with spaces, not tabs."
    if text.startswith("```", at):
        return ". Remove the lines of ``` round the config."
    if text[at - 1 : at + 1] == "${":
        return '. Inside { } or [ ], put quotes round "${VARIABLE}".'
    for pattern, advice in _PASTED.items():
        if found := re.search(pattern, text[:at], re.MULTILINE):
            return f". Line {_line_at(text, found.start())} {advice}."
    return ""


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _check_size(data: Any, path: Path) -> None:
    """Aliases let a short file stand for an endless or enormous tree."""
    pending = [(data, 1)]
    for _ in range(MAX_VALUES):
        value, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise UsageError(f"{path} is nested more than {MAX_DEPTH} levels deep")
        if isinstance(value, dict | list):
            pending += [(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)]
        if not pending:
            return
    raise UsageError(f"{path} holds more than {MAX_VALUES:,} values")
