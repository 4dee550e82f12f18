"""From a config's data to a tree of rewards."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin

from rl_rewards.config.imports import NamedFunction
from rl_rewards.config.kinds import KINDS, reward_class
from rl_rewards.config.parse import parse_config, shown
from rl_rewards.core.reward import Reward
from rl_rewards.core.settings import InputFile, setting_types
from rl_rewards.errors import UsageError, suggest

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
    """Its data, with the environment's variables filled in. A pipe can be read only once."""
    file = Path(path).expanduser()
    if str(path) in KINDS and not file.is_file():
        return {"type": str(path)}
    if not file.exists():
        types = "" if file.suffix else f", nor a type of reward. {suggest(path, KINDS)}"
        raise UsageError(f"there is no config file {path}{types}")
    return _expand(parse_config(file), _Place(file))


def build(spec: Any, path: str | os.PathLike[str]) -> Reward:
    """The reward for what `read_config` found at `path`."""
    return _build(spec, _Place(Path(path).expanduser()))


@dataclass(frozen=True)
class _Place:
    file: Path
    keys: str = ""

    def __truediv__(self, key: object) -> "_Place":
        return _Place(self.file, f"{self.keys}.{shown(key)}".lstrip("."))

    def item(self, index: int) -> "_Place":
        return _Place(self.file, f"{self.keys}[{index}]")

    def error(self, problem: object) -> UsageError:
        return UsageError(f"{self.file}{self.keys and ', at '}{self.keys}: {problem}")


def _expand(value: Any, place: _Place) -> Any:
    """Fill in ${VAR} and ${VAR:-default}. This follows parsing, so a variable cannot add structure."""

    def fill(match: re.Match[str]) -> str:
        escaped, name, default = match.groups()
        if escaped:
            return match[0][1:]
        if name not in os.environ and default is None:
            raise place.error(
                f"the environment variable {name} is not set. For the text itself, write ${match[0]}"
            )
        return os.environ.get(name) or default or ""

    if isinstance(value, dict):
        return {key: _expand(item, place / key) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, place.item(index)) for index, item in enumerate(value)]
    return _VARIABLE.sub(fill, value) if isinstance(value, str) else value


def _build(spec: Any, place: _Place) -> Reward:
    given = _normal_keys({"type": spec} if isinstance(spec, str) else spec, place)
    kind = str(given.pop("type")).strip().lower()
    if kind not in KINDS:
        raise (place / "type").error(f"unknown type '{shown(kind)}'. {_advice(kind, KINDS)}")
    cls = reward_class(kind)
    types = setting_types(cls)
    for key in given:
        if key not in types:
            raise (place / key).error(f"unknown key '{shown(key)}' for type {kind}. {_advice(key, types)}")
    for key, parameter in inspect.signature(cls).parameters.items():
        if parameter.default is parameter.empty and key not in given:
            raise place.error(f"type {kind} needs '{key}'")
    if kind == "python":
        given.setdefault("folder", ".")
    arguments = {key: _setting(value, types[key], place / key) for key, value in given.items()}
    try:
        return cls(**arguments)
    except UsageError as error:
        raise place.error(error) from error.__cause__


def _advice(word: str, valid: Iterable[str]) -> str:
    if re.search(r"[:=]\S", word):
        return "Write each setting as `key: value`, with a space after the colon."
    return suggest(word, valid)


def _normal_keys(spec: Any, place: _Place) -> dict[str, Any]:
    if not isinstance(spec, dict):
        found = "nothing" if spec is None else f"a {type(spec).__name__}"
        raise place.error(f"expected a reward, such as {{type: verifier}}, but found {found}")
    given = {str(key).strip().lower(): value for key, value in spec.items()}
    if len(given) < len(spec):
        raise place.error("a key is given twice, in different letter case")
    if "type" not in given:
        keys = list(map(shown, given))
        raise place.error(f"'type' is missing beside {keys}. It is one of: {', '.join(KINDS)}.")
    return given


def _setting(value: Any, annotation: Any, place: _Place) -> Any:
    """Build the rewards, and find the files and functions, that a setting's annotation calls for."""
    if annotation is Reward:
        return _build(value, place)
    if get_origin(annotation) in (Union, UnionType) and Reward in get_args(annotation):
        # An optional reward may also be one of a few words, as `Route`'s default may be "skip".
        words = [word for member in get_args(annotation) for word in get_args(member)]
        word = value.strip().lower() if isinstance(value, str) else value
        return word if word is None or word in words else _build(value, place)
    if _mentions(annotation, Reward) and isinstance(value, Mapping):
        return {key: _build(item, place / key) for key, item in value.items()}
    if _mentions(annotation, Reward) and isinstance(value, list):
        return [_build(item, place.item(index)) for index, item in enumerate(value)]
    if _mentions(annotation, InputFile) and isinstance(value, str):
        beside = place.file.absolute().parent / os.path.expanduser(value)
        return beside if beside.exists() else value
    if isinstance(value, str) and any(get_origin(member) is Callable for member in get_args(annotation)):
        try:
            return NamedFunction(value, place.file.absolute().parent)
        except UsageError as error:
            raise place.error(error) from error.__cause__
    return value


def _mentions(annotation: Any, target: Any) -> bool:
    inner = get_args(annotation) if get_origin(annotation) else ()
    return annotation == target or any(_mentions(argument, target) for argument in inner)
