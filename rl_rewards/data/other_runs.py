"""The records that verl, TRL and NeMo Gym keep of a run, which we read as we read our own logs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from rl_rewards.core.column_names import REFERENCE_COLUMNS, TRAINERS_REFERENCE_COLUMNS, with_reply
from rl_rewards.core.columns import truncation_in
from rl_rewards.core.groups import digest
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.data.log import is_logged

Columns = Mapping[str, Any]


class Logged(NamedTuple):
    """What a trainer wrote down of a sample's score."""

    reward: str  # This names what the score is.
    score: Score


class Trainer(NamedTuple):
    keys: frozenset[str]  # A row with all these keys is this trainer's.
    prompt: str
    read_score: Callable[[Columns], Logged]
    read_group: Callable[[Columns], Any]  # It returns None if the row does not name its group.

    def columns(self, row: Columns) -> dict[str, Any]:
        """Return the row as a data set would hold it, with the trainer's group."""
        others = {name: value for name, value in row.items() if name != self.prompt}
        if isinstance(row[self.prompt], Mapping):
            others = dict(row)  # A request has the tools too.
        named = self.read_group(row)
        group = digest(row[self.prompt]) if named is None else named
        return others | {"prompt": row[self.prompt], "group": f"step {row.get('step')}, group {group}"}

    def sample(self, row: Columns) -> Sample:
        """Return the row's sample, for a reader that has no reward to say what the reference is."""
        info = with_reply(self.columns(row))
        reference = next((info[name] for name in _REFERENCES if name in info), None)
        prompt, completion, group = info.pop("prompt"), info.pop("completion", None), info.pop("group")
        return Sample(prompt, completion, reference, group, info, truncated=truncation_in(info))

    def logged(self, row: Columns) -> Logged:
        if "status" in row and "parts" in row:  # `rl-rewards score` has scored the row again.
            return Logged("score", Score.from_dict(row))
        return self.read_score(row)

    def score_columns(self, row: Columns) -> set[str]:
        """Return the names of the columns that belong to one rollout, and not to its problem."""
        return {*self.keys, *self.read_score(row).score.parts, *_ROLLOUT_KEYS} - {"prompt", "gts", _REQUEST}


_REQUEST = "responses_create_params"
_REFERENCES = (*TRAINERS_REFERENCE_COLUMNS, *REFERENCE_COLUMNS)
_ROLLOUT_KEYS = ("uid", "request_id", "_ng_task_index", "_ng_rollout_index", "mask_sample")


def _number(value: Any) -> Score:
    """Read a stored score. Trainers write null or NaN where a reward did not apply."""
    return Score.of(None if isinstance(value, float) and math.isnan(value) else value)


def _verl_score(row: Columns) -> Logged:
    # What a reward function returned beside its score is in further columns.
    extras = [name for name in row if name not in _VERL.keys and type(row[name]) in (int, float, bool)]
    parts = {name: _number(row[name]) for name in extras if name not in _ROLLOUT_KEYS}
    return Logged("score", replace(_number(row["score"]), parts=parts))


def _verl_group(row: Columns) -> Any:
    # The id is that of the prompt, followed by the numbers of the rollout and of its output.
    return None if row.get("uid") is None else str(row["uid"]).rsplit("_", 2)[0]


def _trl_score(row: Columns) -> Logged:
    """TRL stores each reward function's value, but no weights. So the total's name spells out the sum."""

    def is_reward(name: str) -> bool:
        return isinstance(row[name], float) and name not in ("advantage", *REFERENCE_COLUMNS)

    names = list(row)
    parts = {
        name: _number(row[name]) for name in takewhile(is_reward, names[names.index("completion") + 1 :])
    }
    values = [part.value for part in parts.values() if part.value is not None]
    total = Score.of(sum(values) if values else None, parts=parts)
    return Logged(" + ".join(parts) or "reward", total)


def _nemo_gym_score(row: Columns) -> Logged:
    if row.get("mask_sample"):
        return Logged("reward", Score(None, "masked", str(row.get("failure_reason") or "")))
    return Logged("reward", _number(row["reward"]))


_VERL = Trainer(frozenset(("input", "output", "gts", "score", "step")), "input", _verl_score, _verl_group)
_TRAINERS = (
    _VERL,
    Trainer(
        frozenset(("step", "prompt", "completion", "advantage")),
        "prompt",
        _trl_score,
        lambda row: None,
    ),
    Trainer(
        frozenset((_REQUEST, "response", "reward")),
        _REQUEST,
        _nemo_gym_score,
        lambda row: row.get("_ng_task_index"),
    ),
)


def trainer_of(row: Columns) -> Trainer | None:
    """Return the trainer that wrote a row, or None for any other row."""
    if is_logged(row):
        return None
    for trainer in _TRAINERS:
        if row.keys() >= trainer.keys:
            return trainer
    return None
