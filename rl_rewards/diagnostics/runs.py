"""Where a logged sample lies in its run: its step, a restart, and its group."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from rl_rewards.core.score import Score
from rl_rewards.data.log import read_score
from rl_rewards.errors import UsageError, excerpt

GROUP_GAP_SECONDS = 300  # with no steps, a prompt that comes back later than this starts a new group
NO_STEPS = (
    f"A prompt starts a new group after a pause of {GROUP_GAP_SECONDS // 60} minutes; "
    "for exact groups, pass --group-size."
)
# For SQL's ORDER BY: the order in which a prompt's samples were made, over the files of all ranks.
IN_ORDER_MADE = "CASE WHEN step IS NULL THEN time ELSE rank END, rowid"

_REMEMBERED_STEPS = 100_000  # a restart goes back less far than this
_LARGEST = 2**53  # a float holds every whole number below it


class Record(NamedTuple):
    """A log's line, apart from its sample."""

    reward: str
    time: float
    rank: int
    step: int | None
    repeat: int  # how often this process had already been at this step: above 0 after a restart
    score: Score


class RecordReader:
    """For one file's lines, in order."""

    def __init__(self) -> None:
        self._visits: Counter[int] = Counter()
        self._at_step: int | None = None

    def record(self, row: dict[str, Any]) -> Record:
        step = row.get("step")  # a data set's own column can be called that too, and hold anything
        step = int(step) if isinstance(step, int | float) and abs(step) < _LARGEST else None
        if step is not None and step != self._at_step:
            self._at_step = step
            self._visits[step % _REMEMBERED_STEPS] += 1
        repeat = 0 if step is None else self._visits[step % _REMEMBERED_STEPS] - 1
        reward, rank = str(row["reward"]), int(_in_range("rank", row.get("rank") or 0))
        return Record(reward, _in_range("time", row["time"]), rank, step, repeat, read_score(row))


def _in_range(key: str, value: Any) -> float:
    if abs(number := float(value)) < _LARGEST:  # false for NaN too
        return number
    raise ValueError(f"its '{key}' is {excerpt(value, 80)}")


@contextmanager
def reading_line(place: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"{place}: this is not a line that Log wrote: {problem}") from None


def starts_group(members: int, group_size: int | None, step: int | None, pause: float) -> bool:
    """Whether a prompt's next sample opens a new group, when the current one has so many `members`."""
    return members == group_size if group_size else step is None and pause > GROUP_GAP_SECONDS
