"""What a judge is asked: its templates, and the text of each field for a sample."""

import copy
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from rl_rewards.chat.messages import content
from rl_rewards.chat.quoting import escape_control_tokens
from rl_rewards.core.columns import ABSENT, column
from rl_rewards.core.sample import Sample, read
from rl_rewards.data.files import open_text
from rl_rewards.errors import UsageError, suggest
from rl_rewards.plain import json_line
from rl_rewards.rewards.judge import turns
from rl_rewards.rewards.judge.placeholders import INFO, OF_A_PAIR, Template
from rl_rewards.rewards.judge.tasks import Task
from rl_rewards.rewards.judge.templates import section_tags
from rl_rewards.rewards.judge.turns import Passage, Piece
from rl_rewards.rewards.stored import is_padding
from rl_rewards.runtime.process import fork_safe

View = Literal["final", "last_line", "full"]
Messages = list[dict[str, Any]]

MAX_TEMPLATE_CHARS = 1_000_000


@fork_safe
@dataclass(frozen=True, eq=False)
class Prompt:
    template: str
    task: Task
    system: str | None
    view: View
    max_response_chars: int
    built_in: bool

    @cached_property
    def parsed(self) -> Template:
        return Template(self.template, self.task.fields)

    @cached_property
    def fields(self) -> list[str]:
        return self.parsed.fields

    def passages(self, sample: Sample) -> dict[str, Passage]:
        twin = copy.copy(sample)  # a sample caches its parsed turns, which would double a batch's memory
        return {field: self._passage(field, twin) for field in self.fields}

    def messages(self, passages: Mapping[str, Passage], limits: Mapping[str, int]) -> Messages:
        texts = {
            field: turns.render(passages.get(field, ()), limits.get(field), self._quote)
            for field in self.fields
        }
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*system, {"role": "user", "content": self.parsed.fill(texts)}]

    def _passage(self, field: str, sample: Sample) -> Passage:
        if field == "conversation":
            return turns.conversation(sample)
        if field == "transcript":
            is_empty = not sample.text.strip() if self.view == "full" else turns.is_silent(sample)
            return () if is_empty else turns.transcript(sample, self.view == "full")
        if field in OF_A_PAIR:
            member = pair_in(sample)[OF_A_PAIR.index(field)]
            return self._passage("response" if turns.is_one_reply(member) else "transcript", member)
        return [Piece(self._text(field, sample))]

    def _text(self, field: str, sample: Sample) -> str:
        if field == "question":
            return sample.question
        if field == "reference":
            return as_text(sample.reference)
        if field == "response":
            text = sample.text if self.view == "full" else read(sample).turns[-1].reply
            return text.rpartition("\n")[2].strip() if self.view == "last_line" else text
        name = field.removeprefix(INFO)
        if (value := column(sample.info, name)) is ABSENT:
            columns = suggest(name, map(str, sample.info)) if sample.info else "The sample has none."
            raise UsageError(f"the judge's template has {{{field}}}, but no column is '{name}'. {columns}")
        return as_text(value)

    @cached_property
    def _sections(self) -> re.Pattern[str]:
        return section_tags(self.template)

    def _quote(self, text: str) -> str:
        if self.built_in:
            text = self._sections.sub("< ", text)
        if not {"conversation", "transcript", *OF_A_PAIR}.isdisjoint(self.fields):
            text = turns.escape_turns(text)
        return escape_control_tokens(text)


def pair_in(sample: Sample) -> list[Sample]:
    """The two that `Pairwise` asks about, with the judge's own `prefill` where they have none."""
    return [
        replace(s, prefill=sample.prefill if s.prefill is None else s.prefill) for s in sample.info["pair"]
    ]


def read_template(path: Path) -> str:
    with open_text(path.expanduser()) as file:
        try:
            text = file.read(MAX_TEMPLATE_CHARS + 1)
            text.encode()
        except (UnicodeError, OSError, EOFError):
            raise UsageError(f"the template {path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_TEMPLATE_CHARS:
        raise UsageError(f"the template {path} has over {MAX_TEMPLATE_CHARS:,} characters")
    return re.sub(r"\r\n?", "\n", text)


def as_text(cell: Any) -> str:
    """A reference or another column. An empty cell is the empty string."""
    if is_padding(cell):
        return ""
    if isinstance(cell, str):
        return cell
    if type(cell) is int:  # This common case skips the round trip through JSON.
        return str(cell)
    data = json.loads(json_line(cell))
    if isinstance(data, list) and all(isinstance(item, Mapping) and "role" in item for item in data):
        return "\n".join(map(content, data))
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
