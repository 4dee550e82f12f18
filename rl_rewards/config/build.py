"""Building a tree of rewards from a config."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin

from rl_rewards.config.kinds import KINDS, reward_class
from rl_rewards.config.parse import parse_config, redact
from rl_rewards.config.python import NamedFunction, PythonReward, source_file
from rl_rewards.core.reward import Reward
from rl_rewards.core.settings import InputFile, setting_types
from rl_rewards.core.tree import Node
from rl_rewards.errors import UsageError, suggest

_PYTHON_FILE = re.compile(r".*\.py(:\w+)?")
_NAME_PYTHON = 'In a config, your own reward is written {type: python, path: "file.py:name"}.'
# This matches ${NAME}, ${NAME:-default} and the escaped form $${NAME}.
_VARIABLE = re.compile(r"(\$?)\$\{(\w+)(?::-([^}]*))?\}")


def load(path: str | os.PathLike[str]) -> Reward:
    """Build a reward from a config file, as the `rl-rewards` commands do.

    In the file, `type` picks the reward and the other keys are its arguments. `${NAME}` is filled in from
    the environment. `type: python` imports code, so load only configs that you trust.

    Args:
        path: A YAML or JSON file, or the name of a type that needs no settings, such as "verifier".

    Raises:
        RewardError: If the file is missing or wrong. The message names the place and the fix.

    Example:
        >>> from pathlib import Path
        >>> from rl_rewards import load
        >>> _ = Path("reward.yaml").write_text("{type: sum, parts: [verifier, format], weights: [1, 0.5]}")
        >>> load("reward.yaml")(prompts=["2 + 2?"], completions=["<think>Easy.</think> 4"], answer=["4"])
        [1.5]
    """
    return build(read_config(path), path)


def read_config(path: str | os.PathLike[str]) -> Any:
    """Return a config's data, with the environment's variables filled in.

    A caller that needs both the data and the reward passes this to `build`. The path may be a pipe,
    which `load` could not read a second time.
    """
    file = Path(path).expanduser()
    if str(path) in KINDS and not file.is_file():
        return {"type": str(path)}
    if _PYTHON_FILE.fullmatch(str(path)):
        raise UsageError(f"{path} is not a config. {_NAME_PYTHON}")
    if not file.exists():
        hint = "" if file.suffix else f", nor a type of reward. {suggest(path, KINDS)}"
        raise UsageError(f"there is no config file {path}{hint}")
    return _expand_variables(parse_config(file), _Location(file))


def build(spec: Any, path: str | os.PathLike[str]) -> Reward:
    """Return the reward for the data that `read_config` found at `path`."""
    return _build_reward(spec, _Location(Path(path).expanduser()))


def files_named(root: Node) -> list[Path]:
    """Return the Python files, and the other files to read, that the settings in a tree name."""
    paths = []
    for node in root.walk():
        if isinstance(node.reward, PythonReward):
            paths.append(source_file(node.reward))
        for setting in fields(node.reward):
            value = getattr(node.reward, setting.name, None)
            if isinstance(value, NamedFunction):
                paths.append(source_file(value))
            elif isinstance(value, Path) and _contains_type(setting.type, InputFile):
                paths.append(value.expanduser())
    return [path for path in paths if path and path.is_file()]


@dataclass(frozen=True)
class _Location:
    """A place in a config, for error messages."""

    file: Path
    keys: str = ""  # An example is "parts.correct.stages[1]".

    def key(self, key: object) -> "_Location":
        return _Location(self.file, f"{self.keys}.{redact(key)}".lstrip("."))

    def index(self, index: int) -> "_Location":
        return _Location(self.file, f"{self.keys}[{index}]")

    def error(self, problem: object) -> UsageError:
        place = f"{self.file}, at {self.keys}" if self.keys else self.file
        return UsageError(f"{place}: {problem}")


def _expand_variables(value: Any, location: _Location) -> Any:
    """Fill in the variables in every string. This comes after parsing, so a variable cannot add structure."""
    if isinstance(value, dict):
        return {key: _expand_variables(item, location.key(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand_variables(item, location.index(index)) for index, item in enumerate(value)]
    if not isinstance(value, str):
        return value

    def substitute(match: re.Match[str]) -> str:
        escape, name, default = match.groups()
        if escape:
            return match[0].removeprefix(escape)
        if name not in os.environ and default is None:
            raise location.error(
                f"the environment variable {name} is not set. For the text itself, write ${match[0]}"
            )
        return os.environ.get(name) or default or ""  # As in a shell, an empty variable gets the default.

    return _VARIABLE.sub(substitute, value)


def _build_reward(spec: Any, location: _Location) -> Reward:
    if isinstance(spec, str):
        spec = {"type": spec}
    if not isinstance(spec, dict):
        found = "nothing" if spec is None else f"a {type(spec).__name__}"
        raise location.error(f"expected a reward, such as {{type: verifier}}, but found {found}")
    given = {str(key).strip().lower(): value for key, value in spec.items()}
    if len(given) < len(spec):
        raise location.error("a key is given twice, in different letter case")

    if "type" not in given:
        keys = [redact(key) for key in given]
        raise location.error(f"'type' is missing beside {keys}. It is one of: {', '.join(KINDS)}.")
    kind = str(given.pop("type")).strip().lower()
    if kind not in KINDS:
        fix = _NAME_PYTHON if _PYTHON_FILE.fullmatch(kind) else _suggest_fix(kind, KINDS)
        raise location.key("type").error(f"unknown type '{redact(kind)}'. {fix}")
    cls = reward_class(kind)

    types = setting_types(cls)
    for key in given:
        if key not in types:
            fix = _suggest_fix(key, types)
            if key == "weight":
                fix = "A sum has the weights beside its parts, as in `weights: {format: 0.1}`."
            elif kind == "python":
                fix += " A class's own arguments go under `args`."
            raise location.key(key).error(f"unknown key '{redact(key)}' for type {kind}. {fix}")
    for key, parameter in inspect.signature(cls).parameters.items():
        if parameter.default is parameter.empty and key not in given:
            raise location.error(f"type {kind} needs '{key}'")
    if kind == "python":
        given.setdefault("folder", ".")  # `_build_setting` turns this into the config's own folder.

    arguments = {key: _build_setting(value, types[key], location.key(key)) for key, value in given.items()}
    try:
        return cls(**arguments)
    except UsageError as error:
        raise location.error(error) from error.__cause__


def _build_setting(value: Any, annotation: Any, location: _Location) -> Any:
    """Build the rewards, and find the files and functions, that a setting's annotation calls for."""
    members = get_args(annotation)
    if annotation is Reward:
        return _build_reward(value, location)
    if get_origin(annotation) in (Union, UnionType) and Reward in members:
        # An optional reward may also be one of a few words, as `Route`'s default may be "skip".
        literals = [literal for member in members for literal in get_args(member)]
        word = value.strip().lower() if isinstance(value, str) else value
        if word is None or word in literals:
            return word
        return _build_reward(value, location)
    if _contains_type(annotation, Reward) and isinstance(value, Mapping):
        return {key: _build_reward(item, location.key(key)) for key, item in value.items()}
    if _contains_type(annotation, Reward) and isinstance(value, list):
        return [_build_reward(item, location.index(index)) for index, item in enumerate(value)]

    folder = location.file.absolute().parent
    if isinstance(value, str) and _contains_type(annotation, InputFile):
        beside_config = folder / os.path.expanduser(value)
        return beside_config if beside_config.exists() else value
    if isinstance(value, str) and any(get_origin(member) is Callable for member in members):
        try:
            return NamedFunction(value, folder)
        except UsageError as error:
            raise location.error(error) from error.__cause__
    return value


def _contains_type(annotation: Any, target: Any) -> bool:
    """Tell whether an annotation is `target` or has it inside, as `list[Reward] | None` has `Reward`."""
    return annotation == target or any(_contains_type(argument, target) for argument in get_args(annotation))


def _suggest_fix(unknown: str, valid: Iterable[str]) -> str:
    if re.search(r"[:=]\S", unknown):  # YAML reads `url:http://host` as one key.
        return "Write each setting as `key: value`, with a space after the colon."
    return suggest(unknown, valid)
