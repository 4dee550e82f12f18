"""The ways to call a user's function: with a sample, as TRL does, or as verl does."""

import inspect
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, Literal

from rl_rewards.core.sample import Sample, read
from rl_rewards.core.score import Score
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.plain import from_array

Style = Literal["sample", "trl", "verl"]

_CALLS = {
    "sample": "function(sample)",
    "trl": "function(prompts=, completions=, **columns)",
    "verl": "function(data_source=, solution_str=, ground_truth=, extra_info=)",
}
_TRL_ARGUMENTS = {"prompts", "completions", "completion_ids"}


class Parameters:
    """The parameters in a function's signature."""

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            found = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # Some built-in functions have no signature.
            found = [inspect.Parameter("any", inspect.Parameter.VAR_KEYWORD)]
        self.named = {p.name: p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self.required = [name for name, p in self.named.items() if p.default is p.empty]
        self.takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in found)

    def accepted(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments that the function takes."""
        return {
            name: value for name, value in keywords.items() if self.takes_any_keyword or name in self.named
        }

    def check_style(self, name: str, style: Style) -> None:
        """Raise if the signature plainly belongs to another style."""
        # A function of one sample may call its argument anything, so one name alone proves nothing.
        takes_several = self.takes_any_keyword or len(self.required) > 1
        if "solution_str" in self.named and takes_several:
            fitting = "verl"
        elif _TRL_ARGUMENTS.intersection(self.required) and takes_several:
            fitting = "trl"
        elif self.required == ["sample"]:
            fitting = "sample"
        else:
            return
        if style != fitting:
            raise UsageError(
                f"'{name}' takes ({', '.join(self.named)}), but style='{style}' calls {_CALLS[style]}. "
                f"Set style='{fitting}'."
            )


def verl_keywords(sample: Sample, parameters: Parameters) -> dict[str, Any]:
    """Return the arguments with which verl would call its `compute_score` for a sample."""
    extra_info = sample.info.get("extra_info")
    if not isinstance(extra_info, Mapping):
        # Under verl itself, our adapter has made the entries of `extra_info` the sample's columns.
        extra_info = {name: value for name, value in sample.info.items() if name != "data_source"}
        if sample.prompt:
            extra_info["prompt"] = sample.prompt
    keywords = {
        "data_source": sample.info.get("data_source"),
        "solution_str": sample.completion if isinstance(sample.completion, str) else read(sample).written,
        "ground_truth": sample.reference,
        "extra_info": dict(extra_info),
    }
    for name in parameters.required:
        if name not in keywords:
            raise UsageError(
                f"the function needs '{name}', but style='verl' passes only {', '.join(keywords)}"
            )
    return parameters.accepted(keywords)


def call_verl_function(function: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    return function(**keywords)


def verl_score(result: Any) -> Score:
    """Read a `compute_score`'s result. In a dict, the other numbers become parts and the rest the reason."""
    if result is None:
        return Score.failed("the function returned None, which verl has no meaning for")
    if not isinstance(result, Mapping):
        return Score.of(result)
    if result.get("score") is None:
        return Score.failed(f"the function returned {excerpt(result, 80)}, which has no 'score'")
    parts, remarks = {}, []
    for key, value in result.items():
        if key == "score":
            continue
        value = from_array(value)
        if isinstance(value, Real) and Score.of(value).status == "ok":
            parts[str(key)] = Score.of(value)
        else:
            remarks.append(f"{key} = {excerpt(value, 80)}")
    return Score.of(result["score"], "; ".join(remarks), parts)
