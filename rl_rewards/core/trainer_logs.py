"""What functions written for TRL log during a trainer's call."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any


class TrainerLogs:
    """Stands in for the trainer's `log_metric` and `log_extra`, which must be called alike on every rank."""

    def __init__(self, state: Any = None) -> None:
        self.state = state  # the trainer's `trainer_state`
        self.metrics: list[tuple[str, float]] = []
        self.extras: dict[str, list[Any]] = {}

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((name, float(value)))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.extras[column] = list(values)

    def summary(self, rows: int) -> tuple[list[tuple[str, float]], list[str]]:
        """For the other ranks: the metrics, and the columns that have a value for every row."""
        return self.metrics, [column for column, values in self.extras.items() if len(values) == rows]

    def pass_on(
        self,
        summaries: Sequence[Any],
        log_metric: Callable[..., Any] | None,
        log_extra: Callable[..., Any] | None,
    ) -> None:
        """Give the trainer each metric's mean over the ranks, and the columns that every rank filled."""
        values = defaultdict(list)
        for name, value in (metric for metrics, _ in summaries for metric in metrics):
            values[name].append(value)
        if log_metric:
            for name in values:
                log_metric(name, sum(values[name]) / len(values[name]))
        if log_extra:
            for column in sorted(set(self.extras).intersection(*(columns for _, columns in summaries))):
                log_extra(column, self.extras[column])


current_logs: ContextVar[TrainerLogs | None] = ContextVar("current_logs", default=None)
