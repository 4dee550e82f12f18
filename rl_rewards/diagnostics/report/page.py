"""From log files to the report's page."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from rl_rewards.diagnostics.report.logs import LogReader
from rl_rewards.diagnostics.report.summary import RewardSummary, summarize
from rl_rewards.diagnostics.report.tally import Tally
from rl_rewards.diagnostics.scratch import scratch_database
from rl_rewards.errors import UsageError

MAX_REWARDS = 16


@dataclass(frozen=True)
class Report:
    files: list[Path]
    cut_lines: int
    rewards: list[RewardSummary]  # several Logs can share a file

    def html(self) -> str:
        from rl_rewards.diagnostics.pages.render import render
        from rl_rewards.diagnostics.report import plots

        return render("report.html", report=self, plots=plots)


def read_report(
    files: list[Path], group_size: int | None = None, on_progress: Callable[[int], None] = lambda rows: None
) -> Report:
    reader = LogReader(files)
    tallies: dict[str, Tally] = {}
    with ExitStack() as stack:
        for count, (sample, record) in enumerate(reader.records(), 1):
            if record.reward not in tallies:
                if len(tallies) == MAX_REWARDS:
                    raise UsageError(f"the logs are of over {MAX_REWARDS} rewards. Report on fewer files.")
                tallies[record.reward] = Tally(stack.enter_context(scratch_database()))
            tallies[record.reward].add(sample, record)
            if count % 1000 == 0:
                on_progress(count)
        rewards = [summarize(name, tally, group_size) for name, tally in tallies.items()]
    if not rewards:
        raise UsageError(f"there are no samples in {', '.join(map(str, files))} yet")
    return Report(files, reader.cut_lines, rewards)
