"""From a file's rows to samples."""

import itertools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

from rl_rewards.chat.layouts import is_conversation
from rl_rewards.chat.thinking import THINK
from rl_rewards.core.call import closes_unopened_thinking, may_be_draft, unknown_prefill
from rl_rewards.core.column_names import (
    CONVERSATION_COLUMNS,
    PAIR_COLUMNS,
    PROMPT_COLUMNS,
    REFERENCE_COLUMNS,
    REPLY_COLUMNS,
    TRAINERS_REFERENCE_COLUMNS,
    with_prompt,
    with_reply,
)
from rl_rewards.core.columns import (
    ABSENT,
    BOOLEANS,
    NOTHING_MISSING,
    TRUNCATION_COLUMNS,
    ColumnReader,
    Missing,
    check_tree_inputs,
    column,
    truncation_in,
)
from rl_rewards.core.sample import Sample, with_markup
from rl_rewards.core.tree import Node
from rl_rewards.data.cells import find_column, number_as_text, parse_conversation, parse_list, parse_reference
from rl_rewards.data.log import find_inputs, is_from_monitor, is_logged, read_columns, read_facts
from rl_rewards.data.other_runs import trainer_of
from rl_rewards.data.preferences import Preference, read_preference
from rl_rewards.data.rows import MAX_BYTES_HELD, Row, read_rows
from rl_rewards.errors import UsageError, excerpt, suggest

LABEL = "correct"  # This column says which of a row's completions are right.

_LOOKAHEAD = 1000  # This many rows are read first, to learn which columns the file has.
_TEXT_COLUMNS = ("prompt", "completion", "completions")


@dataclass(frozen=True)
class Columns:
    """The file's own names for the columns, where they differ. A dot reaches into an object.

    A `prompt` of "" says that the file has no prompts.
    """

    prompt: str | None = None
    completion: str | None = None
    reference: str | None = None
    group: str | None = None


class Item(NamedTuple):
    """One row of a file, with the samples that it holds."""

    row: Row
    samples: list[Sample]
    missing: Missing = NOTHING_MISSING
    is_list: bool = False  # The row has a list of completions, so its results are lists too.
    answered: bool = True  # A row with no completion has one sample, whose completion is empty.
    # In a preference row, each sample is chosen (True), rejected (False) or unrated. Other rows have ().
    chosen: Sequence[bool | None] = ()


def read_samples(
    path: Path,
    root: Node,
    columns: Columns,
    need_completions: bool = True,
    encoding: str | None = None,
    replies: bool = True,
) -> Iterator[Item]:
    """Yield each row of a data set or of a run's logs, with the samples that it holds for this reward.

    A preference row gives one group. If `replies` is false, any replies but `completion` and `completions`
    are columns like any other.
    """
    reader = _SampleReader(root, columns, need_completions, replies)
    return (item for [item] in _read_items(find_inputs([path]), [reader], encoding))


def read_for_each(
    path: Path, roots: Sequence[Node], columns: Columns, encoding: str | None = None
) -> Iterator[list[Item]]:
    """Read a file once for several rewards. Yield a list for each row, with an item for each reward."""
    readers = [_SampleReader(root, columns, need_completions=True, replies=True) for root in roots]
    return _read_items([path], readers, encoding)


def _read_items(
    paths: Sequence[Path], readers: Sequence["_SampleReader"], encoding: str | None
) -> Iterator[list[Item]]:
    references = {name for reader in readers for name in reader.reference_names}
    rows = (row for path in paths for row in read_rows(path, readers[0].header_names, encoding, references))
    rows = (row for row in rows if not is_from_monitor(row.data))
    with SpooledTemporaryFile(MAX_BYTES_HELD) as lookahead:  # Large rows wait on disk.
        column_names: set[str] = set()
        count = 0
        read_error = None
        try:
            for row in itertools.islice(rows, _LOOKAHEAD):
                column_names.update(row.data)
                pickle.dump(row, lookahead)
                count += 1
        except UsageError as error:
            read_error = error  # The error is raised after the good rows before it have been yielded.
        for reader in readers:
            reader.allow_omitted_columns(column_names)

        lookahead.seek(0)
        first_rows = (pickle.load(lookahead) for _ in range(count))
        for row in itertools.chain(first_rows, rows):
            try:
                items = [reader.read(row) for reader in readers]
            except UsageError as error:
                raise row.error(error) from None
            yield items
    if read_error:
        raise read_error


class _SampleReader:
    """Turns the rows of one file into samples for one tree of rewards."""

    def __init__(self, root: Node, columns: Columns, need_completions: bool, replies: bool) -> None:
        self._root = root
        self._column_reader = ColumnReader(root)
        self._need_completions = need_completions
        self._reads_replies = replies
        # This maps a role, such as "prompt", to the column that the user named for it.
        self._renamed = {role: name for role, name in vars(columns).items() if name}
        self._defaults: dict[str, Any] = {"prompt": ""} if columns.prompt == "" else {}
        self._reference_columns = (
            *REFERENCE_COLUMNS,
            *TRAINERS_REFERENCE_COLUMNS,
            *self._column_reader.named,
        )
        # A column that has been asked for by name is not taken for the prompt or the reply.
        self._taken = {*self._column_reader.named, *root.columns, *self._renamed.values()}

        wanted = (*self._reference_columns, *root.columns, *self._renamed.values())
        known = (*_TEXT_COLUMNS, *TRUNCATION_COLUMNS, "group", *map(_top_level, wanted), *wanted)
        self._spellings = {name.lower(): name for name in known}
        paired = (name for pair in PAIR_COLUMNS for name in pair)
        headings = (*_TEXT_COLUMNS, *PROMPT_COLUMNS, *REPLY_COLUMNS, *paired, *self._renamed.values())
        self.header_names = {name.lower() for name in headings}
        references = (*self._reference_columns, *filter(None, [columns.reference]))
        self.reference_names = {name.lower() for name in (*references, *map(_top_level, references))}

        self._last_standard_names: set[str] = set()  # These are from a row that needed no respelling.
        self._preference_count = 0
        self._possible_draft: Sample | None = None
        self._saw_unopened_thinking = False

    def allow_omitted_columns(self, column_names: set[str]) -> None:
        """Let a JSON row leave out its reference or tests, if other rows have them. They are then null."""
        present = set(map(self._standard_spelling, column_names))
        named = self._column_reader.named
        optional = {*named, *map(_top_level, named), _top_level(self._renamed.get("reference", ""))}
        for node in self._root.walk():
            optional.update(node.traits.row_columns)
        usual_references = present.intersection(REFERENCE_COLUMNS)
        if len(usual_references) == 1:
            optional |= usual_references
        self._defaults |= dict.fromkeys(present & optional)

    def read(self, row: Row) -> Item:
        """Return a row's item, and raise if it lacks something that the rewards need."""
        item = self._read_log_row(row) if is_logged(row.data) else _with_truncation(self._read_data_row(row))
        if item.missing.reference or self._root.reads_columns:
            check_tree_inputs(self._root, item.samples[:1], item.missing)
        if self._root.lacks_prefill:
            self._check_prefill_is_known(item.samples)
        return item

    def _read_data_row(self, row: Row) -> Item:
        trainer = None if "prompt" in self._renamed or row.delimiter else trainer_of(row.data)
        columns = trainer.columns(row.data) if trainer else row.data
        if "reference" not in self._renamed:
            return self._make_item(row, columns, source=None)
        item = self._make_item(row, columns, source="reference")
        return item._replace(missing=item.missing._replace(reference_source=self._renamed["reference"]))

    def _read_log_row(self, row: Row) -> Item:
        columns = read_columns(row.data)
        has_other_candidates = any(name in columns for name in REFERENCE_COLUMNS if name != "reference")
        if columns["reference"] is None and has_other_candidates:
            # The logged reward read no reference, so the candidates are still among the other columns.
            del columns["reference"]
            item = self._make_item(row, columns, "reference" if "reference" in self._renamed else None)
        else:
            # The log has settled which column was the reference, and does not have that column's name.
            item = self._make_item(row, columns, "reference")._replace(missing=NOTHING_MISSING)
        facts = read_facts(row.data)
        return item._replace(samples=[replace(sample, **facts) for sample in item.samples])

    def _make_item(self, row: Row, columns: dict[str, Any], source: str | None) -> Item:
        """Return the item for a row's columns. `source` is the reference's standard name, if known."""
        data = self._defaults | self._with_standard_spellings(columns)
        if self._renamed:
            data = self._with_columns_renamed(data)
        if row.delimiter:
            self._parse_cells(data, row.delimiter)
        data = with_prompt(data, self._taken)
        if row.delimiter:
            _parse_conversations(data)
        if self._reads_replies:
            preference = read_preference(data, from_table=bool(row.delimiter))
            if preference:
                return self._make_preference_item(row, preference, source)
            data = with_reply(data, self._taken)

        if "prompt" not in data:
            raise _no_column("prompt", row.data)
        prompt = number_as_text(data.pop("prompt"))
        completion = data.pop("completion", None)
        completions = data.pop("completions", None)
        if isinstance(prompt, dict) and "0" in prompt:
            raise UsageError("the file is laid out by column. From pandas, save it with orient='records'.")
        if completion is not None and completions is not None:
            raise UsageError(
                "the row has both 'completion' and 'completions'. Choose with --completion-column."
            )
        if prompt is None:
            raise UsageError("the prompt is null")
        if isinstance(completion, list) and not all(isinstance(entry, Mapping) for entry in completion):
            completions = completion  # The list holds several completions, not the messages of one.

        if completions is not None:
            if not isinstance(completions, list):
                raise UsageError(f"'completions' must be a list, not {excerpt(completions, 80)}")
            pairs = [(prompt, number_as_text(entry)) for entry in completions]
            samples, missing = self._make_samples(pairs, data, source)
            return Item(row, samples, missing, is_list=True)
        answered = completion is not None
        if self._need_completions and not answered:
            raise _no_column("completion", row.data)
        pairs = [(prompt, number_as_text(completion) if answered else "")]
        samples, missing = self._make_samples(pairs, data, source)
        return Item(row, samples, missing, answered=answered)

    def _make_preference_item(self, row: Row, preference: Preference, source: str | None) -> Item:
        samples, missing = self._make_samples(preference.replies, preference.columns, source)
        # Each row is a group of its own, even if another row has the same prompt.
        self._preference_count += 1
        group = f"preference {self._preference_count}"
        samples = [replace(sample, group=group) if sample.group is None else sample for sample in samples]
        return Item(row, samples, missing, is_list=True, chosen=preference.chosen)

    def _make_samples(
        self, pairs: Sequence[tuple[Any, Any]], columns: Mapping[str, Any], source: str | None
    ) -> tuple[list[Sample], Missing]:
        """Return a sample for each prompt and completion of one row, and what the row lacks."""
        samples, missing = [], NOTHING_MISSING
        for prompt, completion in pairs:
            sample, missing = self._column_reader.sample(prompt, completion, columns, source)
            samples.append(sample)
        return samples, missing

    def _standard_spelling(self, name: str) -> str:
        return self._spellings.get(name.strip().lower(), name)

    def _with_standard_spellings(self, columns: dict[str, Any]) -> dict[str, Any]:
        """Respell known columns, such as " Prompt", unless the row also has the standard spelling."""
        if columns.keys() == self._last_standard_names:
            return columns  # Most files have the same names in every row.
        data = {}
        for name, value in columns.items():
            standard = self._standard_spelling(name)
            data[name if standard in columns else standard] = value
        if len(data) < len(columns):
            raise UsageError(
                f"two columns differ only in letter case or spaces: {', '.join(columns)}. Rename one."
            )
        if data.keys() == columns.keys():
            self._last_standard_names = set(columns)
        return data

    def _with_columns_renamed(self, data: dict[str, Any]) -> dict[str, Any]:
        """Give each column that the user named for a role that role's name."""
        by_role = {}
        for role, name in self._renamed.items():
            by_role[role] = column(data, name)
            if by_role[role] is ABSENT:
                raise UsageError(f"--{role}-column is '{name}', but no column is. {suggest(name, data)}")
        if "completion" in by_role:
            data.pop("completions", None)

        # "prompt" stays because it may name the group too. So does a column that a reward asks for by name.
        moved = set() if self._column_reader.keeps_all else set(self._renamed.values()) - {"prompt"}
        others = {name: value for name, value in data.items() if name not in moved}
        asked_for = {name: data[name] for name in self._column_reader.named if name in data}
        return others | asked_for | by_role

    def _parse_cells(self, data: dict[str, Any], delimiter: str) -> None:
        """Parse a table's lists and missing values in place, because all its cells are text."""
        if "group" in data:
            group = (data["group"] or "").strip()
            data["group"] = group or None
        for name in data:
            if name in self._reference_columns and name != "group":
                data[name] = parse_reference(data[name], name, delimiter)
        for name in data:
            if name.strip().lower() in CONVERSATION_COLUMNS:
                data[name] = parse_conversation(data[name], may_be_object=True)
        for name in ("completions", "responses"):
            if name in data:
                data[name] = parse_list(data[name] or None)

    def _check_prefill_is_known(self, samples: Sequence[Sample]) -> None:
        """Refuse a file with a possible draft and a reply that closes unopened thinking, in either order."""
        for sample in samples:
            if sample.prefill is not None:
                continue
            if isinstance(sample.completion, str) and sample.completion.startswith(THINK.open):
                continue  # A reply that opens its own thinking raises no doubt, so parsing it is skipped.
            sample = with_markup(sample, None, self._root.all_tags)
            if self._possible_draft is None and may_be_draft(sample):
                self._possible_draft = sample
            if not self._saw_unopened_thinking:
                self._saw_unopened_thinking = closes_unopened_thinking(sample)
            if self._possible_draft and self._saw_unopened_thinking:
                raise unknown_prefill(self._root, self._possible_draft)


def _parse_conversations(data: dict[str, Any]) -> None:
    """Parse a table's prompt and reply in place. Beside a plain prompt, a reply is always just text."""
    if "prompt" in data:
        data["prompt"] = parse_conversation(data["prompt"])
    if is_conversation(data.get("prompt")):
        is_request = isinstance(data["prompt"], Mapping)
        for name in data.keys() & {"completion", *REPLY_COLUMNS}:
            data[name] = parse_conversation(data[name], may_be_object=is_request)


def _with_truncation(item: Item) -> Item:
    """Say of each sample whether it was cut off. A row with several completions has a list for that."""
    info = item.samples[0].info if item.samples and item.answered else {}
    cells = {name: parse_list(info[name]) for name in TRUNCATION_COLUMNS if name in info}
    if not cells:
        return item
    count = len(item.samples)
    for name, cell in cells.items():
        if isinstance(cell, list) and len(cell) != count:
            raise UsageError(f"'{name}' has {len(cell)} entries for {count} completions")
    samples = []
    for position, sample in enumerate(item.samples):
        row = {name: cell[position] if isinstance(cell, list) else cell for name, cell in cells.items()}
        samples.append(replace(sample, truncated=truncation_in(row)))
    return item._replace(samples=samples)


def _top_level(name: str) -> str:
    """Return "extra_info" for "extra_info.task"."""
    return name.partition(".")[0]


def _no_column(role: str, data: Mapping[str, Any]) -> UsageError:
    """Return the error for a row with no prompt or no completion."""
    if role in data and data[role] is None:
        return UsageError(f"the {role} is null")
    for side, other in (*PAIR_COLUMNS, *map(reversed, PAIR_COLUMNS)):
        if find_column(data, side) and not find_column(data, other):
            return UsageError(f"the row has '{side}' but no '{other}', and no '{role}' column")
    fix = f"Name yours with --{role}-column"
    if role == "prompt":
        fix += ", or pass --prompt-column '' if there is none"
    return UsageError(f"no '{role}' column among {excerpt(list(data))}. {fix}.")


# Labels.


def read_labels(item: Item, roots: Sequence[Node]) -> list[bool | None]:
    """Return whether each of a row's samples is correct, or None where the row does not say.

    A column that one of the rewards needs as its reference holds no labels.
    """
    count = len(item.samples)
    info = item.samples[0].info if item.samples else {}
    if any(LABEL in root.reference_columns for root in roots):
        return [None] * count
    if not find_column(info, LABEL):
        return [_unpaired_label(item, roots)] * count
    value = parse_list(info[find_column(info, LABEL) or LABEL])
    if isinstance(value, list):
        if len(value) == count:
            return [_parse_label(entry, item.row) for entry in value]
    else:
        label = _parse_label(value, item.row)
        if label is None or count <= 1:
            return [label] * count
    raise item.row.error(f"'{LABEL}' needs one true or false for each of the {count} completions")


def _unpaired_label(item: Item, roots: Sequence[Node]) -> bool | None:
    """Return the true or false `label` with which TRL's unpaired rows rate their one completion."""
    if len(item.samples) != 1 or any("label" in root.reference_columns for root in roots):
        return None
    source = item.missing.reference_source
    if source == "label" and any(root.needs_reference for root in roots):
        return None
    label = item.row.data.get(find_column(item.row.data, "label") or "label")
    if item.row.delimiter:
        return {"true": True, "false": False}.get(str(label).strip().lower())
    return label if isinstance(label, bool) else None


def _parse_label(value: Any, row: Row) -> bool | None:
    text = str(value).strip().lower()
    if value is None or text in ("", "nan"):
        return None
    if text in BOOLEANS:
        return BOOLEANS[text]
    raise row.error(f"'{LABEL}' must be true, false or empty, not {excerpt(value, 40)}")
