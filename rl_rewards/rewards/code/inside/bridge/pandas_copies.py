"""Copying pandas's frames, series, indexes and scalars, through their public constructors."""

from contextlib import suppress
from typing import Any

from numpy import dtype as numpy_dtype
from pandas import (
    NA,
    Categorical,
    CategoricalDtype,
    DataFrame,
    DatetimeIndex,
    DatetimeTZDtype,
    Index,
    Interval,
    MultiIndex,
    NaT,
    Period,
    RangeIndex,
    Series,
    Timedelta,
    TimedeltaIndex,
    Timestamp,
    array,
)
from pandas.api.extensions import ExtensionArray, ExtensionDtype
from pandas.api.types import pandas_dtype

from rl_rewards.rewards.code.inside.bridge.copies import Codec, attributes
from rl_rewards.rewards.code.inside.bridge.numpy_copies import build_array, split_array


def _split_column(values: Any) -> tuple[Any, ...]:
    """Return the values of a series, an index or one of pandas's arrays."""
    kind = values.dtype
    if isinstance(kind, numpy_dtype):
        return ("numpy", split_array(values.to_numpy()))
    if isinstance(kind, CategoricalDtype):
        return ("codes", split_array(Categorical(values).codes), kind.categories, bool(kind.ordered))
    if isinstance(kind, DatetimeTZDtype):
        return ("times", split_array(DatetimeIndex(values).tz_convert(None).to_numpy()), kind.tz)
    return ("items", tuple(values), str(kind))


def _build_column(form: str, contents: tuple[Any, ...], *details: Any) -> Any:
    if form == "items":
        return array(list(contents), dtype=details[0])
    values = build_array(*contents)
    if form == "codes":
        return Categorical.from_codes(values, *details)
    if form == "times":
        return DatetimeIndex(values).tz_localize("UTC").tz_convert(details[0]).array
    return values


def _build_series(column: tuple[Any, ...], **settings: Any) -> Any:
    values = _build_column(*column)
    return Series(values, dtype=values.dtype, **settings)  # pandas would otherwise guess a type for objects.


def _fill_series(series: Any, parts: list[Any]) -> None:
    column, index, name = parts
    Series.__init__(series, _build_series(column, index=index), name=name)


def _split_frame(frame: Any) -> list[Any]:
    return [frame.columns, frame.index, *(_split_column(column) for _, column in frame.items())]


def _fill_frame(frame: Any, parts: list[Any]) -> None:
    labels, index, *columns = parts
    # Positions stand in for the labels, which may repeat.
    filled = DataFrame(dict(enumerate(map(_build_series, columns))), index=RangeIndex(len(index)))
    filled.columns, filled.index = labels, index
    DataFrame.__init__(frame, filled)


def _split_index(index: Any) -> list[Any]:
    has_frequency = isinstance(index, DatetimeIndex | TimedeltaIndex)
    return [_split_column(index), index.name, index.freqstr if has_frequency else None]


def _build_index(column: tuple[Any, ...], name: Any, frequency: str | None) -> Any:
    values = _build_column(*column)
    index = Index(values, dtype=values.dtype, name=name, tupleize_cols=False)
    if frequency:
        with suppress(ValueError):  # A custom frequency has no name that rebuilds it.
            index.freq = frequency
    return index


def _split_multi_index(index: Any) -> list[Any]:
    return [tuple(index.levels), tuple(map(split_array, index.codes)), tuple(index.names)]


def _build_multi_index(levels: Any, codes: Any, names: Any) -> Any:
    return MultiIndex(levels, [build_array(*level_codes) for level_codes in codes], names=names)


def _build_timestamp(instant: Any, zone: Any) -> Any:
    return Timestamp(instant) if zone is None else Timestamp(instant).tz_localize("UTC").tz_convert(zone)


CODECS = [
    Codec(DataFrame, _split_frame, DataFrame, _fill_frame, has_own_parts=False),
    Codec(
        Series,
        lambda series: [_split_column(series), series.index, series.name],
        lambda: Series(dtype=object),
        _fill_series,
        has_own_parts=False,
    ),
    Codec(Index, _split_index, _build_index),
    Codec(RangeIndex, attributes("start", "stop", "step", "name"), lambda *p: RangeIndex(*p[:3], name=p[3])),
    Codec(MultiIndex, _split_multi_index, _build_multi_index),
    Codec(ExtensionArray, lambda values: _split_column(Series(values)), lambda *p: array(_build_column(*p))),
    Codec(ExtensionDtype, lambda kind: [str(kind)], pandas_dtype),
    Codec(Timestamp, attributes("asm8", "tz"), _build_timestamp),
    Codec(Timedelta, attributes("asm8"), Timedelta),
    Codec(Period, attributes("ordinal", "freqstr"), lambda ordinal, name: Period(ordinal=ordinal, freq=name)),
    Codec(Interval, attributes("left", "right", "closed"), Interval),
    Codec(type(NaT), lambda _: (), lambda: NaT),
    Codec(type(NA), lambda _: (), lambda: NA),
]
