"""Showing a comparison in sentences and tables. The page uses the same ones as the terminal."""

from collections.abc import Iterator
from typing import NamedTuple

from rich.cells import cell_len

from rl_rewards.diagnostics.compare.agreement import Agreement
from rl_rewards.diagnostics.compare.result import CompareResult, PairResult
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
            text = f"{pair.first} and the logged reward part over the run: {signs}. Look for a hack."
            yield Verdict(text, is_bad=True)

    candidates = [reward for reward in result.all_rewards if reward.scored]
    if not result.basis or not candidates:
        return
    best = max(candidates, key=lambda reward: reward.accuracy or 0)
    if best.interval and best.interval[0] <= (result.chance or 0):
        text = f"No reward is clearly better than random scores, which get {percent(result.chance)}."
        yield Verdict(text, is_bad=True)
    elif len(candidates) > 1:
        close_names = []
        for pair in result.pairs:
            may_be_equal = pair.interval and pair.interval[0] <= 0 <= pair.interval[1]
            if may_be_equal and best.name in (pair.first, pair.second):
                close_names.append(pair.second if pair.first == best.name else pair.first)
        if close_names:
            certainty = f"but this input cannot tell it apart from {' or '.join(close_names)}"
        else:
            certainty = "by more than chance would explain"
        yield Verdict(f"{best.name} is the most accurate, {certainty}.", is_bad=False)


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


def _subsets_table(result: CompareResult) -> Table:
    rows = []
    for name, subset in result.subsets.items():
        row = [Cell(name), Cell(plural(subset.count, _COUNTED[subset.basis]))]
        for reward in result.all_rewards:
            row.append(_accuracy_cell(reward.subsets[name].accuracy, reward.subsets[name].interval))
        rows.append(row)
    bases_differ = any(subset.basis != result.basis for subset in result.subsets.values())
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
    header += ["Rank agreement", "Groups both rank"]

    rows = []
    for pair in result.pairs:
        row = [Cell(f"{pair.first} against {pair.second}")]
        if pair.difference is not None and pair.interval:
            low, high = pair.interval
            row.append(Cell(f"{100 * pair.difference:+.1f}", f"{100 * low:+.1f} to {100 * high:+.1f}"))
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
