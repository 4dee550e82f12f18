"""The comparison's page."""

from rl_rewards.diagnostics.compare import plots, tables
from rl_rewards.diagnostics.compare.result import Measurements
from rl_rewards.diagnostics.compare.store import Store
from rl_rewards.diagnostics.pages.render import render

MAX_POINTS = 600
_PLOTTABLE = 1e150  # matplotlib overflows near the end of the floats


def comparison_page(result: Measurements, store: Store) -> str:
    def points(first: int, second: int) -> list[tuple[float, float, bool | None]]:
        """The groups are numbered in random order, so the first few are a sample."""
        return store.query(
            f"SELECT value{first}, value{second}, label FROM samples "
            f"WHERE max(abs(value{first}), abs(value{second})) < ? ORDER BY group_number LIMIT ?",
            *(_PLOTTABLE, MAX_POINTS),
        ).fetchall()

    return render("compare.html", result=result, tables=tables, plots=plots, points=points)
