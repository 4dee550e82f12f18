"""Selecting rows for supervised, preference or RL training from scored groups, in TRL's layouts."""

import math
import pickle
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rl_rewards.chat.messages import Text, as_messages
from rl_rewards.core.columns import ABSENT, TRUNCATION_COLUMNS, column
from rl_rewards.core.groups import digest, is_flat
from rl_rewards.core.sample import EVALUATION, POLICY_TOKENS, Sample, read
from rl_rewards.core.score import Score
from rl_rewards.data.log import group_in_run, is_logged
from rl_rewards.data.other_runs import trainer_of
from rl_rewards.data.samples import LABEL, Item
from rl_rewards.errors import UsageError

NO_MARGIN = "with no margin"

# Only the columns that TRL reads are copied, because others could mislead a trainer about the layout.
_COPIED_COLUMNS = ("tools", "chat_template_kwargs", "image", "images")
# These columns describe one completion or its score, so a selected prompt does not keep them.
_REPLY_COLUMNS = {"step", "completion_ids", LABEL, POLICY_TOKENS, *TRUNCATION_COLUMNS}
_RESULT_COLUMNS = ({"score", "status", "reason", "parts"}, {"scores", "statuses", "reasons", "parts"})


class _Candidate(NamedTuple):
    sample: Sample
    value: float


@dataclass
class _Group:
    """A group's best and worst samples so far. Of two with equal scores, the first is kept."""

    problem: dict[str, Any]  # This is the row to write if prompts are selected.
    is_evaluation: bool
    best: _Candidate | None = None
    worst: _Candidate | None = None
    has_failure: bool = False
    total: float = 0.0
    scored: int = 0

    def add(self, sample: Sample, score: Score, value: float | None) -> None:
        if score.status in ("failed", "masked"):
            self.has_failure = True
        if value is None:
            return
        self.total += value
        self.scored += 1
        if self.best is None or value > self.best.value:
            self.best = _Candidate(sample, value)
        if self.worst is None or value < self.worst.value:
            self.worst = _Candidate(sample, value)


class TrainingRows:
    """Selects each group's "best" completion, its best and worst as a "pair", or "prompts" to train on.

    A group's margin is its best score minus its worst. With no `min_margin`, any margin above 0 will do.
    The groups wait in `database`, since their members can be anywhere in the file.
    """

    def __init__(
        self,
        kind: str,
        min_score: float | None,
        min_margin: float | None,
        group_size: int | None,
        database: sqlite3.Connection,
    ) -> None:
        self.kind = kind
        self._min_score = min_score
        self._min_margin = min_margin
        self._group_size = None if kind == "prompts" else group_size
        self._database = database
        database.executescript("""
            CREATE TABLE groups (key, size, content);
            CREATE INDEX groups_by_key ON groups (key);
        """)

    def add(self, item: Item, scores: Sequence[Score]) -> None:
        for sample, score in zip(item.samples, scores, strict=True):
            _refuse_pictures(sample)
            is_evaluation = sample.info.get(EVALUATION) is True
            key = digest([self._key(item, sample), is_evaluation])
            latest = self._database.execute(
                "SELECT rowid, size, content FROM groups WHERE key = ? ORDER BY rowid DESC LIMIT 1", [key]
            ).fetchone()
            # A reward with a `group_size` splits the samples of one prompt into groups of that size.
            if latest is None or latest[1] == self._group_size:
                problem = _problem(item, sample) if self.kind == "prompts" else {}
                rowid, size, group = None, 0, _Group(problem, is_evaluation)
            else:
                rowid, size, group = latest[0], latest[1], pickle.loads(latest[2])
            # A normalised score averages 0 for every prompt, so it says nothing of how hard one is.
            group.add(sample, score, score.raw_value if self.kind == "prompts" else score.value)
            self._database.execute(
                "REPLACE INTO groups (rowid, key, size, content) VALUES (?, ?, ?, ?)",
                [rowid, key, size + 1, pickle.dumps(group)],
            )

    def outcomes(self) -> Counter[str | None]:
        """Count the groups by the reason for leaving them out. The key None counts the selected groups."""
        return Counter(map(self._reason_to_leave_out, self._groups()))

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield a row for each selected group. A trainer takes the layout from the first, so all get one."""
        as_chat = False
        columns: set[str] = set()
        for group in self._selected():
            for sample, _ in self._candidates(group):
                texts = [sample.prompt] if self.kind == "prompts" else [sample.prompt, sample.completion]
                as_chat = as_chat or not all(isinstance(text, str) for text in texts)
                columns.update(name for name in _COPIED_COLUMNS if sample.info.get(name) is not None)

        for group in self._selected():
            best, *others = self._candidates(group)
            prompt, reply = _prompt_and_reply(best.sample, as_chat)
            copied = {name: best.sample.info.get(name) for name in _COPIED_COLUMNS if name in columns}
            if self.kind == "prompts":
                prompt = as_messages(best.sample.prompt, "user") if as_chat else best.sample.prompt
                yield {"prompt": prompt, **group.problem, "mean_score": group.total / group.scored}
            elif self.kind == "pair":
                (worst,) = others
                yield {
                    "prompt": prompt,
                    "chosen": reply,
                    "rejected": _prompt_and_reply(worst.sample, as_chat)[1],
                    "chosen_score": best.value,
                    "rejected_score": worst.value,
                    **copied,
                }
            else:
                yield {"prompt": prompt, "completion": reply, "score": best.value, **copied}

    def _key(self, item: Item, sample: Sample) -> Any:
        if self.kind != "prompts":
            return group_in_run(sample)
        # A run gives a prompt a new group at each step, and it is to be written once.
        has_own_group = is_logged(item.row.data) or trainer_of(item.row.data) or item.chosen
        return (replace(sample, group=None) if has_own_group else sample).group_key

    def _groups(self) -> Iterator[_Group]:
        return (pickle.loads(content) for (content,) in self._database.execute("SELECT content FROM groups"))

    def _selected(self) -> Iterator[_Group]:
        return (group for group in self._groups() if self._reason_to_leave_out(group) is None)

    def _candidates(self, group: _Group) -> list[_Candidate]:
        assert group.best and group.worst
        return [group.best, group.worst] if self.kind == "pair" else [group.best]

    def _reason_to_leave_out(self, group: _Group) -> str | None:
        best, worst = group.best, group.worst
        if group.is_evaluation:
            return "from evaluation"
        if group.has_failure:
            return "with a failure"
        if best is None or worst is None:
            return "skipped"
        if self._min_score is not None and _is_below(best.value, self._min_score):
            return "below --min-score"
        # A noisy scorer can give one text two scores.
        is_tie = is_flat((best.value, worst.value)) or best.sample.completion == worst.sample.completion
        if is_tie and (self.kind == "pair" or self._min_margin != 0):
            return NO_MARGIN
        if self._min_margin and _is_below(best.value - worst.value, self._min_margin):
            return "below --min-margin"
        if self.kind == "pair" and best.sample.prompt != worst.sample.prompt:
            return "with different prompts"
        return None


def _problem(item: Item, sample: Sample) -> dict[str, Any]:
    """Return the columns that go with a sample's prompt, with the reference under the file's own name."""
    row = item.row.data
    trainer = trainer_of(row)
    dropped = _REPLY_COLUMNS | (trainer.score_columns(row) if trainer else set())
    dropped = dropped.union(*(names for names in _RESULT_COLUMNS if names <= row.keys()))
    columns = {name: value for name, value in sample.info.items() if name not in dropped}
    source = item.missing.reference_source
    if source is None and sample.reference is not None:  # A log does not know the column's name.
        source = "reference"
    if "group" in row and not is_logged(row):
        columns["group"] = sample.group
    if source and column(columns, source) is ABSENT:
        columns[source] = sample.reference
    return columns


def _refuse_pictures(sample: Sample) -> None:
    for image in sample.images:
        # Parquet holds a picture as bytes, or as {"bytes": ..., "path": ...}.
        content = image.get("bytes") if isinstance(image, Mapping) else image
        if isinstance(content, bytes):
            raise UsageError("--select writes JSON, which cannot hold pictures. Give their paths instead.")


def _is_below(value: float, minimum: float) -> bool:
    return value < minimum and not math.isclose(value, minimum)  # 0.3 - 0.1 is a little under 0.2.


def _prompt_and_reply(sample: Sample, as_chat: bool) -> tuple[Text, Text]:
    """Return the prompt and the whole reply, including the opening that a template or the prompt gave it."""
    if not as_chat:
        return sample.prompt, f"{read(sample).hidden_prefill}{sample.completion}"
    prompt = as_messages(sample.prompt, "user")
    cut = len(prompt)
    if prompt and prompt[-1]["role"] == "assistant":
        cut -= 1  # That turn is the opening of the reply.
    messages = sample.messages
    return messages[:cut], messages[cut:] or as_messages("", "assistant")
