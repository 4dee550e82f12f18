"""The comparison in words and tables, for the terminal and the page alike."""

from collections.abc import Iterator
from typing import NamedTuple

from rl_rewards.diagnostics.compare.agreement import Agreement
from rl_rewards.diagnostics.compare.course import Stretch
from rl_rewards.diagnostics.compare.result import Measurements, PairFigures
from rl_rewards.diagnostics.compare.rewardbench import Sections
from rl_rewards.diagnostics.pages.text import number, percent, plural
from rl_rewards.diagnostics.stats import Interval

_MEANINGS = {
    "rows": ("row", "the chosen reply scores higher"),
    "groups": ("group", "a correct completion scores above a wrong one for the same prompt"),
    "pooled": ("completion", "a correct completion scores above a wrong one for any prompt"),
}


class Cell(NamedTuple):
    text: str
    detail: str = ""
    bar: tuple[float, float, float] | None = None  # a share between the ends of its interval
    is_bad: bool = False


class Table(NamedTuple):
    title: str
    caption: str
    header: list[str]
    rows: list[list[Cell]]


def scope(result: Measurements) -> str:
    drawn = f", drawn with seed {result.seed}" if result.limit else ""
    return (
        f"{plural(result.samples, 'sample')} in {plural(result.groups, 'group')}{drawn}, "
        f"from {plural(result.rows, 'row')} in {plural(len(result.files), 'file')}"
    )


def verdicts(result: Measurements) -> Iterator[tuple[str, bool]]:
    """What a reader came for, each with whether it is bad news."""
    for pair in result.pairs:
        if pair.parting:
            signs = "; ".join(pair.parting)
            yield f"{pair.first} and the logged reward part over the run: {signs}. Look for a hack.", True
    ranked = sorted((side for side in result.sides if side.scored), key=lambda side: -(side.accuracy or 0))
    if not result.basis or not ranked:
        return
    best, *others = ranked
    if best.interval and best.interval[0] <= (result.chance or 0):
        yield f"No reward is clearly better than random scores, which get {percent(result.chance)}.", True
    elif others:
        own = [pair for pair in result.pairs if best.name in (pair.first, pair.second)]
        close = [pair for pair in own if pair.interval and pair.interval[0] <= 0 <= pair.interval[1]]
        names = [pair.second if pair.first == best.name else pair.first for pair in close]
        doubt = f", but this input cannot tell it apart from {' or '.join(names)}" if names else ""
        yield f"{best.name} is the most accurate{doubt or ', by more than chance would explain'}.", False


def tables(result: Measurements) -> Iterator[Table]:
    yield _rewards(result)
    if result.subsets:
        yield _subsets(result)
    if found := [side.rewardbench for side in result.sides if side.rewardbench]:
        yield _rewardbench(found, _names(result))
    if result.pairs:
        yield _pairs(result)


def _rewards(result: Measurements) -> Table:
    header, caption = ["Reward", "Prefers longer", "Failures", "Samples/s"], ""
    rows = [
        [
            Cell(side.name),
            Cell(percent(side.prefers_longer)),
            Cell(f"{side.failures:,}", is_bad=side.failures > 0),
            Cell(number(side.samples_per_second)),
        ]
        for side in result.sides
    ]
    if result.basis:
        noun, meaning = _MEANINGS[result.basis]
        caption = (
            f"Accuracy is how often {meaning}, over {plural(result.count, noun)}. "
            f"A tie is no win, and random scores get {percent(result.chance)}."
        )
        header[1:1] = ["Accuracy (95% interval)", "Ties"]
        for row, side in zip(rows, result.sides, strict=True):
            row[1:1] = [_share(side.accuracy, side.interval), Cell(percent(side.ties))]
    if result.labels_prefer_longer is not None:
        rows.append(list(map(Cell, ["the labels", "", "", percent(result.labels_prefer_longer), "", ""])))
    return Table("Rewards", caption, header, rows)


def _subsets(result: Measurements) -> Table:
    rows = [
        [
            Cell(name),
            Cell(plural(subset.count, _MEANINGS[subset.basis][0])),
            *(_share(side.subsets[name].accuracy, side.subsets[name].interval) for side in result.sides),
        ]
        for name, subset in result.subsets.items()
    ]
    is_mixed = len({result.basis, *(subset.basis for subset in result.subsets.values())}) > 1
    caption = "Where the size is in completions, they are compared across prompts." if is_mixed else ""
    return Table(f"Accuracy by {result.by}", caption, ["Subset", "Size", *_names(result)], rows)


def _rewardbench(found: list[Sections], names: list[str]) -> Table:
    columns = [each.sections | ({} if each.score is None else {"Score": each.score}) for each in found]
    rows = [[Cell(name), *(Cell(f"{100 * each[name]:.1f}") for each in columns)] for name in columns[0]]
    caption = "A section has no rows, so there is no score." if found[0].score is None else ""
    return Table(f"RewardBench {found[0].version}, by its own rules", caption, ["Section", *names], rows)


def _pairs(result: Measurements) -> Table:
    header = ["Pair", "Rank agreement", "Groups both rank"]
    rows = [
        [
            Cell(f"{pair.first} against {pair.second}"),
            _agreement(pair.agreement),
            Cell(f"{pair.agreement.groups if pair.agreement else 0:,}"),
        ]
        for pair in result.pairs
    ]
    if result.basis:
        header.insert(1, "Difference in points")
        for row, pair in zip(rows, result.pairs, strict=True):
            low, high = (f"{100 * end:+.1f}" for end in pair.interval or ())
            row.insert(1, Cell(f"{100 * (pair.difference or 0):+.1f}", f"{low} to {high}"))
    caption = "Rank agreement runs from 1, the same order within every group, to -1, the reverse."
    return Table("Between rewards", caption, header, rows)


def course(result: Measurements, pair: PairFigures) -> Table:
    def span(stretch: Stretch) -> str:
        ends = (f"{end:,}" if result.unit == "step" else number(end) for end in (stretch.start, stretch.end))
        return " to ".join(dict.fromkeys(ends))

    rows = [
        [Cell(span(stretch)), *(Cell(number(mean)) for mean in stretch.means), _agreement(stretch.agreement)]
        for stretch in pair.fifths
    ]
    header = [f"{result.unit}s".title(), f"Mean {pair.first}", f"Mean {pair.second}", "Rank agreement"]
    return Table(f"{pair.first} against {pair.second}, over the run", "", header, rows)


def _names(result: Measurements) -> list[str]:
    return [side.name for side in result.sides]


def _share(value: float | None, interval: Interval | None) -> Cell:
    low, high = interval or (0, 1)
    return Cell(percent(value, precise=True), f"{100 * low:.1f} to {100 * high:.1f}", (low, value or 0, high))


def _agreement(agreement: Agreement | None) -> Cell:
    if not agreement:
        return Cell(number(None))
    return Cell(f"{agreement.tau:.2f}", "{:.2f} to {:.2f}".format(*agreement.interval))
