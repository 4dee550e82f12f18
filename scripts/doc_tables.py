"""Writes the manual's tables of settings and flags from the code, so that each is described once.

    python -m scripts.doc_tables [PAGE ...]

A page asks for a table with the line `<!-- settings of Verifier -->` or `<!-- flags of score -->`, followed
by the line `<!-- end -->`. Whatever stands between the two is replaced.
"""

import dataclasses
import inspect
import json
import re
import sys
from collections.abc import Iterable, Sequence
from enum import Enum
from pathlib import Path
from typing import Any

import docstring_parser
import typer

import rl_rewards
import rl_rewards.trainers
from rl_rewards.cli.main import app
from rl_rewards.rewards.functions.reward import FunctionReward

ROOT = Path(__file__).parents[1]
TABLE = re.compile(r"^<!-- (settings|flags) of (\S+) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)


def with_tables(page: str) -> str:
    """Return a page's text with its tables up to date."""

    def fill(marker: re.Match[str]) -> str:
        kind, name = marker.groups()
        table = settings_table(name) if kind == "settings" else flags_table(name)
        return f"<!-- {kind} of {name} -->\n\n{table}\n\n<!-- end -->"

    return TABLE.sub(fill, page)


def settings_table(name: str) -> str:
    """Describe the arguments of a public class or function, from the `Args` in its docstring."""
    target = getattr(rl_rewards.trainers if name in rl_rewards.trainers.__all__ else rl_rewards, name)
    meanings = {}
    for owner in reversed(getattr(target, "__mro__", [target])):
        docstring = docstring_parser.parse(owner.__doc__ or "", docstring_parser.DocstringStyle.GOOGLE)
        meanings.update({entry.arg_name: entry.description for entry in docstring.params})

    if target is rl_rewards.as_reward:
        target = FunctionReward  # `as_reward` passes its options on to this class.
    parameters = dict(inspect.signature(target).parameters)
    if isinstance(target, type) and rl_rewards.Reward in target.__mro__[1:]:
        # The settings that every reward has stand once, in the table of `Reward`.
        for shared in inspect.signature(rl_rewards.Reward).parameters:
            del parameters[shared]
    undescribed = [setting for setting in parameters if setting not in meanings]
    if undescribed:
        raise ValueError(f"Add {', '.join(undescribed)} to the Args in the docstring of {name}.")

    rows = [
        (f"`{setting}`", _default_of_setting(target, parameter), meanings[setting])
        for setting, parameter in parameters.items()
    ]
    is_record = dataclasses.is_dataclass(target) and rl_rewards.Reward not in getattr(target, "__mro__", ())
    return _table(("Field" if is_record else "Setting", "Default", "Meaning"), rows)


def flags_table(name: str) -> str:
    """Describe a command's arguments and flags, from the texts that its `--help` shows."""
    command: Any = typer.main.get_command(app)
    rows = []
    for flag in command.commands[name].params:
        if not flag.help:
            raise ValueError(f"Give {flag.opts[0]} of the command {name} a help text.")
        spelling = flag.metavar or flag.name.upper()
        if flag.param_type_name == "option":
            spelling = f"{', '.join(flag.opts)} {flag.metavar or ''}".strip()
        default = "required" if flag.required else "" if flag.default is False else _show(flag.default)
        rows.append((f"`{spelling}`", default, flag.help))
    return _table(("Argument", "Default", "Meaning"), rows)


def _default_of_setting(target: Any, parameter: inspect.Parameter) -> str:
    field = getattr(target, "__dataclass_fields__", {}).get(parameter.name)
    if field and field.default_factory is not dataclasses.MISSING:
        return _show(field.default_factory())
    return "required" if parameter.default is parameter.empty else _show(parameter.default)


def _show(default: Any) -> str:
    if isinstance(default, Enum | Path):
        default = getattr(default, "value", None) or str(default)
    if default is None or default in ((), [], {}):
        return ""
    return f"`{json.dumps(default)}`" if isinstance(default, str) else f"`{default!r}`"


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *([_cell(text) for text in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(text: str) -> str:
    """Put a text on one line, and keep a tag such as <think> from being taken for HTML."""
    pieces = " ".join(text.split()).split("`")
    pieces[::2] = [prose.replace("<", "&lt;") for prose in pieces[::2]]
    return "`".join(pieces).replace("|", "\\|")


def main() -> None:
    for page in map(Path, sys.argv[1:] or ROOT.glob("docs/**/*.md")):
        text = page.read_text()
        updated = with_tables(text)
        if updated != text:
            page.write_text(updated)
            print(f"Updated {page}")


if __name__ == "__main__":
    main()
