"""The comparison as lines of plain text."""

from collections.abc import Iterator

from rich.cells import cell_len

from rl_rewards.diagnostics.compare import tables
from rl_rewards.diagnostics.compare.result import Measurements, PairFigures
from rl_rewards.diagnostics.pages.text import clip, number, visible

Line = tuple[str, str | None]  # with its style


def lines(result: Measurements) -> Iterator[Line]:
    yield f"{tables.scope(result)}.", None
    courses = [
        tables.course(result, p) for p in result.pairs if p.fifths and p.second == result.sides[-1].name
    ]
    for table in (*tables.tables(result), *courses):
        yield "", None
        yield from _table(table)
    if result.pairs:
        yield from _examples(_closest_call(result))
    closing = [
        *((f"Note: {note}", "yellow") for note in result.notes),
        *(
            (f"{side.name}: {cause.count:,} x {_one_line(cause.cause, 160)}", "red")
            for side in result.sides
            for cause in side.causes[:3]
        ),
        *((text, "bold red" if is_bad else "bold green") for text, is_bad in tables.verdicts(result)),
    ]
    yield from [("", None), *closing] if closing else ()


def _table(table: tables.Table) -> Iterator[Line]:
    texts = [[f"{c.text} ({c.detail})" if c.detail else c.text for c in row] for row in table.rows]
    rows = [[_one_line(text, 100) for text in row] for row in (table.header, *texts)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    yield table.title, "bold"
    for position, row in enumerate(rows):
        padded = (text + " " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True))
        yield f"  {'  '.join(padded)}".rstrip(), None if position else "underline"
    if table.caption:
        yield f"  {table.caption}", "dim"


def _closest_call(result: Measurements) -> PairFigures:
    """The two most accurate, or without labels the two that agree least."""
    if not result.basis:
        return min(result.pairs, key=lambda pair: pair.agreement.tau if pair.agreement else 1)
    accuracy = {side.name: side.accuracy or 0 for side in result.sides}
    return max(result.pairs, key=lambda pair: accuracy[pair.first] + accuracy[pair.second])


def _examples(pair: PairFigures) -> Iterator[Line]:
    """Only the first each way. The page and the JSON have more."""
    if examples := pair.first_favours[:1] + pair.second_favours[:1]:
        yield "", None
        yield f"Where {pair.first} and {pair.second} differ most", "bold"
    for example in examples:
        first, second = map(number, example.scores)
        label = f", {example.label}" if example.label else ""
        yield f"  {example.place}{label}: {pair.first} {first}, {pair.second} {second}", None
        text = example.completion
        yield f"    {text if len(text) <= 90 else '...' + text[-87:]!r}", "dim"


def _one_line(text: str, limit: int) -> str:
    return visible(" ".join(clip(text, limit).split()))
