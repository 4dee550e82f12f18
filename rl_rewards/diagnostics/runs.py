"""Placing a log's samples in their run: at a step, before or after a restart, and in a group."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from rl_rewards.core.score import Score
from rl_rewards.data.log import MAX_PAUSE_SECONDS, is_from_monitor, is_logged, read_score
from rl_rewards.data.other_runs import trainer_of
from rl_rewards.data.rows import Row
from rl_rewards.errors import UsageError, excerpt

GROUPING_NOTE = (
    f"A prompt starts a new group after a pause of {MAX_PAUSE_SECONDS // 60} minutes; "
    "for exact groups, pass --group-size."
)
# These terms for SQL's ORDER BY sort a prompt's samples as they were generated, over the files of all ranks.
GENERATION_ORDER = "CASE WHEN step IS NULL THEN time ELSE rank END, rowid"

_MAX_REMEMBERED_STEPS = 100_000  # A restart goes back fewer steps than this.
_MAX_EXACT_INTEGER = 2**53  # A float holds every whole number below this.


class LoggedAlarm(NamedTuple):
    """A `Watch`'s alarm. The step and the time are those at which the two rewards began to part."""

    step: int | None
    time: float
    sign: str


class Watched(NamedTuple):
    """What a monitor's line says of the reward that was paid."""

    reward: str
    score: float | None
    alarm: LoggedAlarm | None


class Record(NamedTuple):
    """What a log's line holds besides its sample."""

    reward: str
    time: float
    rank: int
    step: int | None
    repeat: int  # This counts the process's earlier runs of the same step. It is above 0 after a restart.
    score: Score
    is_evaluation: bool = False
    watched: Watched | None = None  # With this, the score is a monitor's.

    @property
    def title(self) -> str:
        """The reward's name, which sets evaluation apart from training."""
        return f"{self.reward} (evaluation)" if self.is_evaluation else self.reward


def is_from_run(row: Row) -> bool:
    """Tell whether a row is a line of our log, or another trainer's record of a rollout."""
    return is_logged(row.data) or (not row.delimiter and trainer_of(row.data) is not None)


class RecordReader:
    """Reads the lines of one file in order, and notices the steps that ran again."""

    def __init__(self) -> None:
        self._runs_of_step: Counter[int] = Counter()
        self._current_step: int | None = None

    def read(self, row: dict[str, Any]) -> Record:
        step, repeat = None, 0
        logged_step = row.get("step")  # A data set may have its own column of this name, with any values.
        if isinstance(logged_step, int | float) and abs(logged_step) < _MAX_EXACT_INTEGER:
            step = int(logged_step)
            slot = step % _MAX_REMEMBERED_STEPS
            # A monitor's lines come some steps late, and must not pass for a restart.
            if step != self._current_step and not is_from_monitor(row):
                self._current_step = step
                self._runs_of_step[slot] += 1
            repeat = max(0, self._runs_of_step[slot] - 1)

        trainer = trainer_of(row)
        if trainer:  # It records neither ranks nor times.
            logged = trainer.logged(row)
            return Record(logged.reward, 0.0, 0, step, repeat, logged.score)
        reward = str(row["reward"])
        rank = int(_checked_number("rank", row.get("rank") or 0))
        time = _checked_number("time", row["time"])
        watched = _read_watched(row["watched"]) if is_from_monitor(row) else None
        return Record(
            reward, time, rank, step, repeat, read_score(row), row.get("evaluation") is True, watched
        )


def _read_watched(watched: dict[str, Any]) -> Watched:
    alarm = watched.get("alarm")
    if alarm:
        step = None if alarm["step"] is None else int(_checked_number("step", alarm["step"]))
        alarm = LoggedAlarm(step, _checked_number("time", alarm["time"]), str(alarm["sign"]))
    return Watched(str(watched["reward"]), Score.of(watched["score"]).value, alarm)


def _checked_number(key: str, value: Any) -> float:
    number = float(value)
    if abs(number) < _MAX_EXACT_INTEGER:  # NaN fails this test too.
        return number
    raise ValueError(f"its '{key}' is {excerpt(value, 80)}")


@contextmanager
def refusing_malformed_line(place: str) -> Iterator[None]:
    """Turn an error from reading a log's line into a `UsageError` that names the line."""
    try:
        yield
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"{place}: this is not a line that Log wrote: {problem}") from None


def starts_new_group(current_size: int, group_size: int | None, step: int | None, pause: float) -> bool:
    """Tell whether a prompt's next sample, logged after `pause` seconds, belongs to a new group."""
    if group_size:
        return current_size == group_size
    return step is None and pause > MAX_PAUSE_SECONDS
