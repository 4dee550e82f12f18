"""References and other columns, found by the question."""

import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from rl_rewards.chat.messages import content, question
from rl_rewards.chat.transcripts import Transcripts
from rl_rewards.core.columns import column
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample, Text
from rl_rewards.core.tree import Tree
from rl_rewards.data.rows import read_rows
from rl_rewards.data.samples import Columns, read_samples
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.plain import from_array

# A file, references by question, or rows such as a data set's.
Source = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]]

QUESTION_COLUMNS = ("prompt", "query", "question", "problem", "input")


class Entry(NamedTuple):
    reference: Any
    info: Mapping[str, Any]
    place: str


class References:
    def __init__(
        self,
        source: Source,
        reward: Reward,
        transcripts: Transcripts,
        reference_column: str | None,
        encoding: str | None,
    ) -> None:
        self._entries: dict[str, Entry] = {}
        self._aliases: dict[str, str | None] = {}  # questions without white space; None if two share one
        tree = Tree(reward)
        self._needs_reference = tree.need("needs_reference")
        self._deciding = [*tree.columns, *tree.reference_columns]
        for place, sample in _read(source, reward, reference_column, encoding):
            prompt = (
                transcripts.read_prompt(sample.prompt) if isinstance(sample.prompt, str) else sample.prompt
            )
            self._add(prompt, Entry(sample.reference, sample.info, place))
        if not self._entries:
            raise UsageError(f"there are no references in {excerpt(source, 120)}: no row has a question")
        self._lengths = sorted({len(asked) for asked in self._entries}, reverse=True)

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, prompt: Text) -> Entry | None:
        asked = _key(question(prompt))
        return self._entries.get(asked) or self._entries.get(self._aliases.get(_alias(asked)) or "")

    def question_opening(self, text: str) -> str | None:
        """The longest known question that a text starts with."""
        return next((text[:length] for length in self._lengths if text[:length] in self._entries), None)

    def _add(self, prompt: Text, entry: Entry) -> None:
        asked = _key(question(prompt))
        if not asked:
            return  # it would match every text in which no question is found
        first = self._entries.setdefault(asked, entry)
        for name in self._deciding:
            if _differ(column(first.info, name, None), column(entry.info, name, None)):
                raise _conflict(f"values of '{name}'", asked, first, entry)
        if _differ(first.reference, entry.reference):
            if self._needs_reference:
                raise _conflict("references", asked, first, entry)
            self._entries[asked] = first._replace(reference=None)
        # Decoding can change white space, and Gemma and Mistral join the system message to the question.
        system = (
            "" if isinstance(prompt, str) else "".join(content(m) for m in prompt if m["role"] == "system")
        )
        for alias in {_alias(asked), _alias(_key(system + asked))}:
            self._aliases[alias] = asked if self._aliases.get(alias, asked) == asked else None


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
    source: Source, reward: Reward, reference_column: str | None, encoding: str | None
) -> Iterator[tuple[str, Sample]]:
    """Each row as a sample with no completion, and its place."""
    if isinstance(source, str | os.PathLike):
        yield from _read_file(Path(source).expanduser(), reward, reference_column, encoding)
    elif isinstance(source, Mapping):
        for number, (asked, reference) in enumerate(source.items(), 1):
            yield f"references, entry {number}", Sample(asked, "", reference)
    else:
        reader = Tree(reward).column_reader()
        for number, row in enumerate(source, 1):
            place, columns = f"references, row {number}", dict(row)
            yield place, reader.sample(columns.pop(_question_column(row, place)), "", columns)


def _read_file(
    path: Path, reward: Reward, reference_column: str | None, encoding: str | None
) -> Iterator[tuple[str, Sample]]:
    with closing(read_rows(path, QUESTION_COLUMNS, encoding)) as rows:  # type: ignore[type-var]
        first = next(rows, None)
    if first is not None:
        asked = _question_column(first.data, first.place).strip()
        columns = Columns(prompt=None if asked.lower() == "prompt" else asked, reference=reference_column)
        items = read_samples(
            path, reward, columns, need_completions=False, encoding=encoding, preferences=False
        )
        for item in items:
            yield from ((item.row.place, sample) for sample in item.samples[:1])


def _question_column(row: Mapping[str, Any], place: str) -> str:
    spellings = {key.strip().lower(): key for key in row}
    for name in QUESTION_COLUMNS:
        if name in spellings:
            return spellings[name]
    raise UsageError(
        f"{place}: the question must be in a column named {', '.join(QUESTION_COLUMNS)}; "
        f"the columns are {excerpt(list(row))}"
    )
