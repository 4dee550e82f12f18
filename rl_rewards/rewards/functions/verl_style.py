"""Calling a `compute_score` written for verl."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from rl_rewards.core.sample import Sample, read
from rl_rewards.core.score import Score
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.plain import from_array
from rl_rewards.rewards.functions.signatures import Parameters


def keywords(sample: Sample, parameters: Parameters) -> dict[str, Any]:
    extra = sample.info.get("extra_info")
    if not isinstance(extra, Mapping):  # under verl itself, its entries are the sample's columns
        extra = {key: value for key, value in sample.info.items() if key != "data_source"}
        extra |= {"prompt": sample.prompt} if sample.prompt else {}
    given = {
        "data_source": sample.info.get("data_source"),
        "solution_str": sample.completion if isinstance(sample.completion, str) else read(sample).written,
        "ground_truth": sample.reference,
        "extra_info": dict(extra),
    }
    for name in set(parameters.required) - given.keys():
        raise UsageError(f"the function needs '{name}', but style='verl' passes only {', '.join(given)}")
    return parameters.accepted(given)


def score(result: Any) -> Score:
    """In a dict, each other number is a part, and the rest make the reason."""
    if result is None:
        return Score.failed("the function returned None, which verl has no meaning for")
    if not isinstance(result, Mapping):
        return Score.of(result)
    if result.get("score") is None:
        return Score.failed(f"the function returned {excerpt(result, 80)}, which has no 'score'")
    others = {str(key): from_array(value) for key, value in result.items() if key != "score"}
    numbers = {key: Score.of(value) for key, value in others.items() if isinstance(value, Real)}
    parts = {key: part for key, part in numbers.items() if part.status == "ok"}
    reason = "; ".join(f"{key} = {excerpt(value, 80)}" for key, value in others.items() if key not in parts)
    return Score.of(result["score"], reason, parts)
