"""References and other columns, found by the question."""

import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from rl_rewards.chat.messages import content, question
from rl_rewards.chat.transcripts import Transcripts
from rl_rewards.core.column_names import CONVERSATION_COLUMNS, PROMPT_COLUMNS
from rl_rewards.core.columns import ColumnReader, Missing, check_tree_inputs, column
from rl_rewards.core.sample import Sample, Text
from rl_rewards.core.tree import Node
from rl_rewards.data.rows import read_rows
from rl_rewards.data.samples import Columns, read_samples
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.plain import from_array

# A source is a file, a mapping from question to reference, or rows such as a data set's.
Source = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]]


class Entry(NamedTuple):
    reference: Any
    info: Mapping[str, Any]
    place: str


class References:
    def __init__(
        self,
        source: Source,
        root: Node,
        transcripts: Transcripts,
        reference_column: str | None,
        encoding: str | None,
    ) -> None:
        self.missing = Missing()
        self._entries: dict[str, Entry] = {}
        # The keys are the questions without white space. The value is None if two questions share a key.
        self._aliases: dict[str, str | None] = {}
        self._needs_reference = root.needs_reference
        self._deciding_columns = [*root.columns, *root.reference_columns]
        for place, sample, missing in _read(source, root, reference_column, encoding):
            prompt = (
                transcripts.read_prompt(sample.prompt) if isinstance(sample.prompt, str) else sample.prompt
            )
            self._add(prompt, Entry(sample.reference, sample.info, place))
            self.missing = self.missing.union(missing)
        if not self._entries:
            raise UsageError(f"there are no references in {excerpt(source, 120)}: no row has a question")
        self._lengths = sorted({len(asked) for asked in self._entries}, reverse=True)

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, prompt: Text) -> Entry | None:
        asked = _key(question(prompt))
        if asked in self._entries:
            return self._entries[asked]
        known = self._aliases.get(_alias(asked))
        return self._entries[known] if known else None

    def question_opening(self, text: str) -> str | None:
        """Return the longest known question that a text starts with."""
        return next((text[:length] for length in self._lengths if text[:length] in self._entries), None)

    def _add(self, prompt: Text, entry: Entry) -> None:
        asked = _key(question(prompt))
        if not asked:
            return  # An empty question would match every text in which none is found.
        first = self._entries.setdefault(asked, entry)
        for name in self._deciding_columns:
            if _differ(column(first.info, name, None), column(entry.info, name, None)):
                raise _conflict(f"values of '{name}'", asked, first, entry)
        if _differ(first.reference, entry.reference):
            if self._needs_reference:
                raise _conflict("references", asked, first, entry)
            self._entries[asked] = first._replace(reference=None)
        # Decoding can change white space, and Gemma and Mistral join the system message to the question.
        messages = [] if isinstance(prompt, str) else prompt
        system = "".join(content(message) for message in messages if message["role"] == "system")
        for alias in {_alias(asked), _alias(_key(system + asked))}:
            is_shared = self._aliases.get(alias, asked) != asked
            self._aliases[alias] = None if is_shared else asked


def _key(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def _alias(key: str) -> str:
    return "".join(key.split())


def _differ(first: Any, second: Any) -> bool:
    first, second = from_array(first), from_array(second)
    return first != second and str(first).strip() != str(second).strip()


def _conflict(what: str, asked: str, first: Entry, second: Entry) -> UsageError:
    return UsageError(
        f"{second.place}: two different {what} for the question {excerpt(asked)}; the other is at "
        f"{first.place}. Keep one, or reword a question."
    )


def _read(
    source: Source, root: Node, reference_column: str | None, encoding: str | None
) -> Iterator[tuple[str, Sample, Missing]]:
    """Yield each row's place, the row as a sample with no completion, and what it lacks."""
    if isinstance(source, str | os.PathLike):
        yield from _read_file(Path(source).expanduser(), root, reference_column, encoding)
    elif isinstance(source, Mapping):
        for number, (asked, reference) in enumerate(source.items(), 1):
            yield f"references, entry {number}", Sample(asked, "", reference), Missing()
    else:
        reader = ColumnReader(root)
        for number, row in enumerate(source, 1):
            place, columns = f"references, row {number}", dict(row)
            name = _question_column(row, place)
            prompt = columns[name] if name in CONVERSATION_COLUMNS else columns.pop(name)
            sample, missing = reader.sample(prompt, "", columns)
            check_tree_inputs(root, [sample], missing)
            yield place, sample, missing


def _read_file(
    path: Path, root: Node, reference_column: str | None, encoding: str | None
) -> Iterator[tuple[str, Sample, Missing]]:
    with closing(read_rows(path, PROMPT_COLUMNS, encoding)) as rows:  # type: ignore[type-var]
        first = next(rows, None)
    if first is None:
        return
    name = _question_column(first.data, first.place).strip()
    columns = Columns(
        prompt=None if name.lower() in ("prompt", *CONVERSATION_COLUMNS) else name, reference=reference_column
    )
    for item in read_samples(path, root, columns, need_completions=False, encoding=encoding, replies=False):
        if item.samples:
            yield item.row.place, item.samples[0], item.missing


def _question_column(row: Mapping[str, Any], place: str) -> str:
    spellings = {key.strip().lower(): key for key in row}
    for name in PROMPT_COLUMNS:
        if name in spellings:
            return spellings[name]
    raise UsageError(
        f"{place}: the question must be in a column named {', '.join(PROMPT_COLUMNS)}; "
        f"the columns are {excerpt(list(row))}"
    )
