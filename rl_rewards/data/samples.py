"""From a file's rows to samples."""

import itertools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

from rl_rewards.core.columns import ABSENT, REFERENCE_COLUMNS, column
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample, is_chat
from rl_rewards.core.tree import Tree
from rl_rewards.data.cells import heading, number_as_text, reference_cell, spelt_list
from rl_rewards.data.log import is_logged, read_columns, read_prefill
from rl_rewards.data.preferences import SIDES, Preference, read_preference
from rl_rewards.data.row import MAX_BYTES_HELD, Row
from rl_rewards.data.rows import read_rows
from rl_rewards.errors import UsageError, excerpt, suggest

_LOOKAHEAD = 1000
_TEXTS = ("prompt", "completion", "completions")


@dataclass(frozen=True)
class Columns:
    """The file's own names for the columns, where they differ. A dot reaches into an object.

    A `prompt` of "" says that the file has none.
    """

    prompt: str | None = None
    completion: str | None = None
    reference: str | None = None
    group: str | None = None


@dataclass(frozen=True)
class Item:
    row: Row
    samples: list[Sample]
    many: bool = False  # the row has a list of completions
    answered: bool = True  # if not, its one sample has an empty completion
    # For each sample of a preference row: chosen, rejected, or None if unrated. Empty for other rows.
    chosen: Sequence[bool | None] = ()


def read_samples(
    path: Path,
    reward: Reward,
    columns: Columns,
    need_completions: bool = True,
    encoding: str | None = None,
    preferences: bool = True,
) -> Iterator[Item]:
    """Each row of a data file or a reward log, with the samples it holds for this reward.

    A preference row gives one group. Without `preferences`, its replies are columns like any other.
    """
    reader = _SampleReader(reward, columns, need_completions, preferences)
    return (item for [item] in _read(path, [reader], encoding))


def read_for_each(
    path: Path, rewards: Sequence[Reward], columns: Columns, encoding: str | None = None
) -> Iterator[list[Item]]:
    """As `read_samples`, with each row as each of the rewards reads it."""
    return _read(path, [_SampleReader(reward, columns, True, True) for reward in rewards], encoding)


def _read(path: Path, readers: Sequence["_SampleReader"], encoding: str | None) -> Iterator[list[Item]]:
    rows = read_rows(path, readers[0].headings, encoding)
    present: set[str] = set()
    count, fault = 0, None
    with SpooledTemporaryFile(MAX_BYTES_HELD) as first:  # large rows wait on disk
        try:
            for row in itertools.islice(rows, _LOOKAHEAD):
                present.update(row.data)
                pickle.dump(row, first)
                count += 1
        except UsageError as error:
            fault = error  # raised in its turn, after the good rows before it
        for reader in readers:
            reader.learn_columns(present)
        first.seek(0)
        for row in itertools.chain((pickle.load(first) for _ in range(count)), rows):
            try:
                yield [reader.item(row) for reader in readers]
            except UsageError as error:
                raise row.error(error) from None
    if fault:
        raise fault


class _SampleReader:
    def __init__(self, reward: Reward, columns: Columns, need_completions: bool, preferences: bool) -> None:
        self._reader = Tree(reward).column_reader()
        self._source = "reference" if columns.reference else None
        self._renamed = {role: name for role, name in vars(columns).items() if name}
        self._need_completions = need_completions
        self._preferences = preferences
        self._groups = itertools.count(1)
        self._references = (*REFERENCE_COLUMNS, *self._reader.named)
        given = (*self._references, *self._reader.routed, *self._renamed.values())
        known = (*_TEXTS, "group", *map(_outermost, given), *given)
        self._spellings = {name.lower(): name for name in known}
        self.headings = {name.lower() for name in (*_TEXTS, *SIDES, *self._renamed.values())}
        self._defaults: dict[str, Any] = {"prompt": ""} if columns.prompt == "" else {}

    def learn_columns(self, keys: set[str]) -> None:
        """In JSON, a row with no reference may leave the key out. That is no error if other rows have it."""
        present = set(map(self._spelling, keys))
        wanted = (
            *self._reader.named,
            *map(_outermost, (*self._reader.named, self._renamed.get("reference", ""))),
        )
        self._defaults |= dict.fromkeys(present.intersection(wanted))
        if len(usual := present.intersection(REFERENCE_COLUMNS)) == 1:
            self._defaults |= dict.fromkeys(usual)

    def item(self, row: Row) -> Item:
        if not is_logged(row.data):
            return self._item(row, row.data, self._source)
        # A log has already settled which column was the reference.
        item = self._item(row, read_columns(row.data), "reference")
        if (prefill := read_prefill(row.data)) is None:
            return item
        return replace(item, samples=[replace(sample, prefill=prefill) for sample in item.samples])

    def _item(self, row: Row, columns: dict[str, Any], source: str | None) -> Item:
        data = self._standard_names(columns)
        if row.delimiter:
            self._read_cells(data, row.delimiter)
        if self._preferences and (preference := read_preference(data, from_table=bool(row.delimiter))):
            return self._group(row, preference, source)
        if "prompt" not in data:
            raise _missing("prompt", row.data)
        prompt, one, several = (data.pop(key, None) for key in _TEXTS)
        if isinstance(prompt, dict) and "0" in prompt:
            raise UsageError("the file is laid out by column. From pandas, save it with orient='records'.")
        if one is not None and several is not None:
            raise UsageError(
                "the row has both 'completion' and 'completions'. Choose with --completion-column."
            )
        if several is None and isinstance(one, list) and not all(isinstance(entry, Mapping) for entry in one):
            one, several = None, one
        if prompt is None:
            raise UsageError("the prompt is null")
        prompt = number_as_text(prompt)
        if several is not None:
            if not isinstance(several, list):
                raise UsageError(f"'completions' must be a list, not {excerpt(several, 80)}")
            return Item(
                row,
                [self._reader.sample(prompt, number_as_text(c), data, source) for c in several],
                many=True,
            )
        if one is None and self._need_completions:
            raise _missing("completion", row.data)
        sample = self._reader.sample(prompt, "" if one is None else number_as_text(one), data, source)
        return Item(row, [sample], answered=one is not None)

    def _group(self, row: Row, preference: Preference, source: str | None) -> Item:
        samples = [self._reader.sample(*pair, preference.columns, source) for pair in preference.replies]
        group = f"preference {next(self._groups)}"  # a prompt may come back in another row
        samples = [replace(sample, group=group) if sample.group is None else sample for sample in samples]
        return Item(row, samples, many=True, chosen=preference.chosen)

    def _spelling(self, key: str) -> str:
        return self._spellings.get(key.strip().lower(), key)

    def _standard_names(self, raw: dict[str, Any]) -> dict[str, Any]:
        data = {}
        for key, value in raw.items():
            name = self._spelling(key)
            data[key if name in raw else name] = value
        if len(data) < len(raw):
            raise UsageError(
                f"two columns differ only in letter case or spaces: {', '.join(raw)}. Rename one."
            )
        data = self._defaults | data
        if not self._renamed:
            return data
        found = {role: _look_up(data, name, role) for role, name in self._renamed.items()}
        if "completion" in found:
            data.pop("completions", None)
        # The prompt's column may name the group too.
        moved = () if self._reader.keeps_all else set(self._renamed.values()) - {"prompt"}
        kept = {key: value for key, value in data.items() if key not in moved}
        return kept | {key: data[key] for key in self._reader.named if key in data} | found

    def _read_cells(self, data: dict[str, Any], delimiter: str) -> None:
        """A table holds only text: lists are spelt out, and an empty cell is a missing value."""
        if "group" in data:
            data["group"] = (data["group"] or "").strip() or None
        for key in data.keys() & {*self._references} - {"group"}:
            data[key] = reference_cell(data[key], key, delimiter)
        if (chat := spelt_list(data.get("prompt"))) and is_chat(chat):
            data["prompt"] = chat
            # Only beside a chat prompt: otherwise a completion that looks like messages is just text.
            if (chat := spelt_list(data.get("completion"))) and is_chat(chat):
                data["completion"] = chat
        if "completions" in data:
            data["completions"] = spelt_list(data["completions"] or None)


def _look_up(data: Mapping[str, Any], name: str, role: str) -> Any:
    if (value := column(data, name)) is ABSENT:
        raise UsageError(f"--{role}-column is '{name}', but no column is. {suggest(name, data)}")
    return value


def _outermost(name: str) -> str:
    return name.partition(".")[0]


def _missing(role: str, data: Mapping[str, Any]) -> UsageError:
    if data.get(role, "") is None:
        return UsageError(f"the {role} is null")
    for side, other in (SIDES, SIDES[::-1]):
        if heading(data, side) and not heading(data, other):
            return UsageError(f"the row has '{side}' but no '{other}', and no '{role}' column")
    option = f"--{role}-column" + (
        ", or pass --prompt-column '' if there is none" if role == "prompt" else ""
    )
    return UsageError(f"no '{role}' column among {excerpt(list(data))}. Name yours with {option}.")
