"""Showing a comparison in sentences and tables. The page uses the same ones as the terminal."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from rich.cells import cell_len

from rl_rewards.diagnostics.compare.accuracy import Accuracy, AllRows, Difference
from rl_rewards.diagnostics.compare.agreement import Agreement
from rl_rewards.diagnostics.compare.result import CompareResult, PairResult, RewardResult
from rl_rewards.diagnostics.pages.text import Line, number, one_line, percent, plural, quote_ending
from rl_rewards.diagnostics.stats import Interval

_MAX_CAUSES_SHOWN = 3

# For each basis of accuracy, these say what is counted and what a win is.
_COUNTED = {"rows": "row", "groups": "group", "pooled": "completion"}
_WIN = {
    "rows": "the chosen reply scores higher",
    "groups": "a correct completion scores above a wrong one for the same prompt",
    "pooled": "a correct completion scores above a wrong one for any prompt",
}


# The sentences.


class Verdict(NamedTuple):
    text: str
    is_bad: bool


def describe_input(result: CompareResult) -> str:
    drawn = f", drawn with seed {result.seed}" if result.limit else ""
    return (
        f"{plural(result.samples, 'sample')} in {plural(result.groups, 'group')}{drawn}, "
        f"from {plural(result.rows, 'row')} in {plural(len(result.files), 'file')}"
    )


def verdicts(result: CompareResult) -> Iterator[Verdict]:
    """Say whether the run looks hacked, and which reward is the most accurate."""
    for pair in result.pairs:
        if pair.parting:
            signs = "; ".join(pair.parting)
            text = (
                f"{pair.first} and the logged reward part over the run, from {result.unit} "
                f"{pair.parted_at:.0f}. With {pair.first} as the monitor, {signs}. Look for a hack."
            )
            yield Verdict(text, is_bad=True)

    if not result.basis:
        return
    candidates = [reward for reward in result.all_rewards if reward.scored]
    # Where groups were left out, the two figures rest on different rows, so each gets its own verdict.
    has_left_out = result.all_rows and result.all_rows.in_mixed_groups < result.all_rows.count
    yield from _accuracy_verdict(
        f"Within the {plural(result.count, 'mixed group')}" if has_left_out else None,
        {reward.name: reward for reward in candidates},
        {(pair.first, pair.second): pair for pair in result.pairs},
        result.chance or 0,
    )
    if has_left_out:
        yield from _accuracy_verdict(
            "Over all labelled rows",
            {reward.name: reward.all_rows for reward in candidates if reward.all_rows},
            {(pair.first, pair.second): pair.all_rows for pair in result.pairs if pair.all_rows},
            chance=0.5,
        )


def _accuracy_verdict(
    scope: str | None,
    accuracies: Mapping[str, RewardResult | Accuracy],
    differences: Mapping[tuple[str, str], PairResult | Difference],
    chance: float,
) -> Iterator[Verdict]:
    if not accuracies:
        return
    best = max(accuracies, key=lambda name: accuracies[name].accuracy or 0)
    interval = accuracies[best].interval
    if interval and interval[0] <= chance:
        subject = f"{scope}, no reward" if scope else "No reward"
        text = f"{subject} is clearly better than random scores, which get {percent(chance)}."
        yield Verdict(text, is_bad=True)
    elif len(accuracies) > 1:
        close_names = []
        for (first, second), difference in differences.items():
            may_be_equal = difference.interval and difference.interval[0] <= 0 <= difference.interval[1]
            if may_be_equal and best in (first, second):
                close_names.append(second if first == best else first)
        if close_names:
            certainty = f"but this input cannot tell it apart from {' or '.join(close_names)}"
        else:
            certainty = "by more than chance would explain"
        subject = f"{scope}, {best}" if scope else best
        yield Verdict(f"{subject} is the most accurate, {certainty}.", is_bad=False)


# The tables.


class Cell(NamedTuple):
    text: str
    detail: str = ""
    bar: tuple[float, float, float] | None = (
        None  # These are an interval's low end, a share and the high end.
    )
    is_bad: bool = False


class Table(NamedTuple):
    title: str
    caption: str
    header: list[str]
    rows: list[list[Cell]]


def summary_tables(result: CompareResult) -> list[Table]:
    """Return the table of the rewards, and then the other tables that the input gives figures for."""
    tables = [_rewards_table(result)]
    if result.all_rows:
        tables.append(_all_rows_table(result, result.all_rows))
    if result.subsets:
        tables.append(_subsets_table(result))
    if any(reward.rewardbench for reward in result.all_rewards):
        tables.append(_rewardbench_table(result))
    if result.pairs:
        tables.append(_pairs_table(result))
    return tables


def _rewards_table(result: CompareResult) -> Table:
    header = ["Reward"]
    caption = ""
    if result.basis:
        header += ["Accuracy (95% interval)", "Ties"]
        count = plural(result.count, _COUNTED[result.basis])
        caption = (
            f"Accuracy is how often {_WIN[result.basis]}, over {count}. "
            f"A tie is no win, and random scores get {percent(result.chance)}."
        )
    header += ["Prefers longer", "Failures", "Samples/s"]

    rows = []
    for reward in result.all_rewards:
        row = [Cell(reward.name)]
        if result.basis:
            row += [_accuracy_cell(reward.accuracy, reward.interval), Cell(percent(reward.ties))]
        row.append(Cell(percent(reward.prefers_longer)))
        row.append(Cell(f"{reward.failures:,}", is_bad=reward.failures > 0))
        row.append(Cell(number(reward.samples_per_second)))
        rows.append(row)
    if result.labels_prefer_longer is not None:
        texts = ["the labels", "", "", percent(result.labels_prefer_longer), "", ""]
        rows.append([Cell(text) for text in texts])
    return Table("Rewards", caption, header, rows)


def _all_rows_table(result: CompareResult, all_rows: AllRows) -> Table:
    rows = []
    for reward in result.all_rewards:
        ties = reward.all_rows.ties if reward.all_rows else None
        rows.append([Cell(reward.name), _all_rows_cell(reward.all_rows), Cell(percent(ties))])
    caption = (
        f"How often {_WIN['pooled']}, over {plural(all_rows.count, 'completion')}. "
        f"The first table uses the {all_rows.in_mixed_groups:,} in groups with both labels."
    )
    return Table("Over all labelled rows", caption, ["Reward", "Accuracy (95% interval)", "Ties"], rows)


def _subsets_table(result: CompareResult) -> Table:
    rows = []
    for name, subset in result.subsets.items():
        row = [Cell(name), Cell(plural(subset.count, _COUNTED[subset.basis]))]
        for reward in result.all_rewards:
            row.append(_accuracy_cell(reward.subsets[name].accuracy, reward.subsets[name].interval))
        rows.append(row)
        if subset.all_rows:
            cells = [_all_rows_cell(reward.subsets[name].all_rows) for reward in result.all_rewards]
            rows.append([Cell(name), Cell(plural(subset.all_rows.count, "completion")), *cells])
    bases_differ = any(subset.basis != result.basis or subset.all_rows for subset in result.subsets.values())
    caption = "Where the size is in completions, they are compared across prompts." if bases_differ else ""
    header = ["Subset", "Size", *(reward.name for reward in result.all_rewards)]
    return Table(f"Accuracy by {result.by}", caption, header, rows)


def _rewardbench_table(result: CompareResult) -> Table:
    columns = [reward.rewardbench for reward in result.all_rewards if reward.rewardbench]
    first = columns[0]  # All rewards had the same rows, so all have the same sections.
    shares_by_row = {name: [column.sections[name] for column in columns] for name in first.sections}
    caption = ""
    if first.score is None:
        caption = "A section has no rows, so there is no score."
    else:
        shares_by_row["Score"] = [column.score or 0.0 for column in columns]

    rows = []
    for name, shares in shares_by_row.items():
        rows.append([Cell(name), *(Cell(f"{100 * share:.1f}") for share in shares)])
    header = ["Section", *(reward.name for reward in result.all_rewards)]
    return Table(f"RewardBench {first.version}, by its own rules", caption, header, rows)


def _pairs_table(result: CompareResult) -> Table:
    header = ["Pair"]
    if result.basis:
        header.append("Difference in points")
    if result.all_rows:
        header.append("Over all rows")
    header += ["Rank agreement", "Groups both rank"]

    rows = []
    for pair in result.pairs:
        row = [Cell(f"{pair.first} against {pair.second}")]
        if result.basis:
            row.append(_difference_cell(pair))
        if result.all_rows:
            row.append(_difference_cell(pair.all_rows))
        groups = pair.agreement.groups if pair.agreement else 0
        row += [_agreement_cell(pair.agreement), Cell(f"{groups:,}")]
        rows.append(row)
    caption = "Rank agreement runs from 1, the same order within every group, to -1, the reverse."
    return Table("Between rewards", caption, header, rows)


def trend_table(result: CompareResult, pair: PairResult) -> Table:
    """Return the table of two rewards' means and agreement in each fifth of a run."""
    rows = []
    for fifth in pair.fifths:
        if result.unit == "step":
            start, end = f"{fifth.start:,}", f"{fifth.end:,}"
        else:
            start, end = number(fifth.start), number(fifth.end)
        span = start if start == end else f"{start} to {end}"
        means = [Cell(number(mean)) for mean in fifth.means]
        rows.append([Cell(span), *means, _agreement_cell(fifth.agreement)])
    header = [f"{result.unit}s".title(), f"Mean {pair.first}", f"Mean {pair.second}", "Rank agreement"]
    return Table(f"{pair.first} against {pair.second}, over the run", "", header, rows)


def _accuracy_cell(accuracy: float | None, interval: Interval | None) -> Cell:
    low, high = interval or (0, 1)
    detail = f"{100 * low:.1f} to {100 * high:.1f}"
    return Cell(percent(accuracy, precise=True), detail, bar=(low, accuracy or 0, high))


def _all_rows_cell(all_rows: Accuracy | None) -> Cell:
    return _accuracy_cell(all_rows.accuracy, all_rows.interval) if all_rows else Cell(number(None))


def _difference_cell(lead: PairResult | Difference | None) -> Cell:
    if lead is None or lead.difference is None or lead.interval is None:
        return Cell(number(None))
    low, high = lead.interval
    return Cell(f"{100 * lead.difference:+.1f}", f"{100 * low:+.1f} to {100 * high:+.1f}")


def _agreement_cell(agreement: Agreement | None) -> Cell:
    if agreement is None:
        return Cell(number(None))
    low, high = agreement.interval
    return Cell(f"{agreement.tau:.2f}", f"{low:.2f} to {high:.2f}")


# The terminal.


def terminal_lines(result: CompareResult) -> Iterator[Line]:
    yield f"{describe_input(result)}.", None

    tables = summary_tables(result)
    for pair in result.pairs:
        # The trends between two configs are only on the page and in the JSON file.
        if pair.fifths and result.logged and pair.second == result.logged.name:
            tables.append(trend_table(result, pair))
    for table in tables:
        yield "", None
        yield from _table_lines(table)
    if result.pairs:
        yield from _disagreement_lines(result)

    closing: list[Line] = [(f"Note: {note}", "yellow") for note in result.notes]
    for reward in result.all_rewards:
        for cause in reward.causes[:_MAX_CAUSES_SHOWN]:
            closing.append((f"{reward.name}: {cause.count:,} x {one_line(cause.cause, 160)}", "red"))
    for verdict in verdicts(result):
        closing.append((verdict.text, "bold red" if verdict.is_bad else "bold green"))
    if closing:
        yield "", None
        yield from closing


def _table_lines(table: Table) -> Iterator[Line]:
    header = [one_line(text, 100) for text in table.header]
    rows = []
    for cells in table.rows:
        texts = [f"{cell.text} ({cell.detail})" if cell.detail else cell.text for cell in cells]
        rows.append([one_line(text, 100) for text in texts])
    # `cell_len` is the width on a terminal, where a Chinese character takes two columns.
    widths = [max(map(cell_len, column)) for column in zip(header, *rows, strict=True)]

    def align(texts: list[str]) -> str:
        padded = [text + " " * (width - cell_len(text)) for text, width in zip(texts, widths, strict=True)]
        return f"  {'  '.join(padded)}".rstrip()

    yield table.title, "bold"
    yield align(header), "underline"
    for row in rows:
        yield align(row), None
    if table.caption:
        yield f"  {table.caption}", "dim"


def _disagreement_lines(result: CompareResult) -> Iterator[Line]:
    """Show one example in each direction, for one pair of rewards. The page and the JSON file have more."""
    if result.basis:  # The user is choosing between the two most accurate rewards.
        accuracy = {reward.name: reward.accuracy or 0 for reward in result.all_rewards}
        pair = max(result.pairs, key=lambda pair: accuracy[pair.first] + accuracy[pair.second])
    else:  # Without labels, the two rewards that agree least have the most to show.
        pair = min(result.pairs, key=lambda pair: pair.agreement.tau if pair.agreement else 1)

    examples = pair.first_favours[:1] + pair.second_favours[:1]
    if examples:
        yield "", None
        yield f"Where {pair.first} and {pair.second} differ most", "bold"
    for example in examples:
        first_score, second_score = map(number, example.scores)
        label = f", {example.label}" if example.label else ""
        yield f"  {example.place}{label}: {pair.first} {first_score}, {pair.second} {second_score}", None
        yield f"    {quote_ending(example.completion)}", "dim"
