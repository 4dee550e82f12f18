"""From a file's rows to samples."""

import itertools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

from rl_rewards.core.call import closes_unopened_thinking, unknown_prefill
from rl_rewards.core.columns import (
    ABSENT,
    NOTHING_MISSING,
    REFERENCE_COLUMNS,
    ColumnReader,
    Missing,
    check_tree_inputs,
    column,
)
from rl_rewards.core.sample import Sample, is_chat, read
from rl_rewards.core.tree import Node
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
    missing: Missing = NOTHING_MISSING
    many: bool = False  # the row has a list of completions
    answered: bool = True  # if not, its one sample has an empty completion
    # For each sample of a preference row: chosen, rejected, or None if unrated. Empty for other rows.
    chosen: Sequence[bool | None] = ()


def read_samples(
    path: Path,
    root: Node,
    columns: Columns,
    need_completions: bool = True,
    encoding: str | None = None,
    preferences: bool = True,
) -> Iterator[Item]:
    """Each row of a data file or a reward log, with the samples it holds for this reward.

    A preference row gives one group. Without `preferences`, its replies are columns like any other.
    """
    reader = _SampleReader(root, columns, need_completions, preferences)
    return (item for [item] in _read(path, [reader], encoding))


def read_for_each(
    path: Path, roots: Sequence[Node], columns: Columns, encoding: str | None = None
) -> Iterator[list[Item]]:
    """As `read_samples`, with each row as each of the rewards reads it."""
    return _read(path, [_SampleReader(root, columns, True, True) for root in roots], encoding)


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
    def __init__(self, root: Node, columns: Columns, need_completions: bool, preferences: bool) -> None:
        self._root, self._reader = root, ColumnReader(root)
        self._reference_column = columns.reference
        self._possible_draft: Sample | None = None
        self._saw_unopened_thinking = False
        self._renamed = {role: name for role, name in vars(columns).items() if name}
        self._need_completions = need_completions
        self._preferences = preferences
        self._groups = itertools.count(1)
        self._references = (*REFERENCE_COLUMNS, *self._reader.named)
        given = (*self._references, *root.columns, *self._renamed.values())
        known = (*_TEXTS, "group", *map(_outermost, given), *given)
        self._spellings = {name.lower(): name for name in known}
        self.headings = {name.lower() for name in (*_TEXTS, *SIDES, *self._renamed.values())}
        self._defaults: dict[str, Any] = {"prompt": ""} if columns.prompt == "" else {}

    def learn_columns(self, keys: set[str]) -> None:
        """In JSON, a row may leave out its reference or tests. They are null if other rows have them."""
        present = set(map(self._spelling, keys))
        wanted = (
            *self._reader.named,
            *(name for node in self._root.walk() for name in node.traits.row_columns),
            *map(_outermost, (*self._reader.named, self._renamed.get("reference", ""))),
        )
        self._defaults |= dict.fromkeys(present.intersection(wanted))
        if len(usual := present.intersection(REFERENCE_COLUMNS)) == 1:
            self._defaults |= dict.fromkeys(usual)

    def item(self, row: Row) -> Item:
        if is_logged(row.data):
            item = self._logged_item(row)
        elif self._reference_column:
            item = self._item(row, row.data, "reference")  # `_standard_names` gives the column that name.
            item = replace(item, missing=item.missing._replace(reference_source=self._reference_column))
        else:
            item = self._item(row, row.data, None)
        if item.missing.reference or self._root.reads_columns:
            check_tree_inputs(self._root, item.samples[:1], item.missing)
        if self._root.lacks_prefill:
            self._check_prefill_is_known(item.samples)
        return item

    def _check_prefill_is_known(self, samples: Sequence[Sample]) -> None:
        """Refuse a file with a possible draft and a reply that closes unopened thinking, in any order."""
        for sample in samples:
            if sample.prefill is not None:
                continue
            if self._possible_draft is None and read(sample).may_be_draft:
                self._possible_draft = sample
            self._saw_unopened_thinking = self._saw_unopened_thinking or closes_unopened_thinking(sample)
            if self._possible_draft and self._saw_unopened_thinking:
                raise unknown_prefill(self._root, self._possible_draft)

    def _logged_item(self, row: Row) -> Item:
        columns = read_columns(row.data)
        if columns["reference"] is None and any(name in columns for name in REFERENCE_COLUMNS[1:]):
            # The logged reward read no reference, so the candidates are still among the other columns.
            del columns["reference"]
            item = self._item(row, columns, "reference" if self._reference_column else None)
        else:
            # The log has settled which column was the reference, and does not have its name.
            item = replace(self._item(row, columns, "reference"), missing=Missing())
        prefill = read_prefill(row.data)
        if prefill is None:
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
            pairs = [(prompt, number_as_text(completion)) for completion in several]
            return Item(row, *self._samples(pairs, data, source), many=True)
        if one is None and self._need_completions:
            raise _missing("completion", row.data)
        pairs = [(prompt, "" if one is None else number_as_text(one))]
        return Item(row, *self._samples(pairs, data, source), answered=one is not None)

    def _group(self, row: Row, preference: Preference, source: str | None) -> Item:
        samples, missing = self._samples(preference.replies, preference.columns, source)
        group = f"preference {next(self._groups)}"  # a prompt may come back in another row
        samples = [replace(sample, group=group) if sample.group is None else sample for sample in samples]
        return Item(row, samples, missing, many=True, chosen=preference.chosen)

    def _samples(
        self, pairs: Sequence[tuple[Any, Any]], columns: Mapping[str, Any], source: str | None
    ) -> tuple[list[Sample], Missing]:
        """Return a sample for each prompt and completion of one row, and what the row lacks."""
        samples, missing = [], Missing()
        for prompt, completion in pairs:
            sample, missing = self._reader.sample(prompt, completion, columns, source)
            samples.append(sample)
        return samples, missing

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
