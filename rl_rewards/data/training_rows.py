"""Selecting rows for supervised or preference training from scored groups, in TRL's layouts."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rl_rewards.chat.messages import Text, as_messages
from rl_rewards.core.groups import is_flat
from rl_rewards.core.sample import Sample, read
from rl_rewards.core.score import Score
from rl_rewards.data.log import group_in_run
from rl_rewards.errors import UsageError

NO_MARGIN = "with no margin"

# Only the columns that TRL reads are copied, because others could mislead a trainer about the layout.
_COPIED_COLUMNS = ("tools", "chat_template_kwargs", "image", "images")


class _Candidate(NamedTuple):
    sample: Sample
    value: float


@dataclass
class _Group:
    """A group's best and worst samples so far. Of two with equal scores, the first is kept."""

    best: _Candidate | None = None
    worst: _Candidate | None = None
    has_failure: bool = False

    def add(self, sample: Sample, score: Score) -> None:
        if score.status in ("failed", "masked"):
            self.has_failure = True
        if score.value is None:
            return
        if self.best is None or score.value > self.best.value:
            self.best = _Candidate(sample, score.value)
        if self.worst is None or score.value < self.worst.value:
            self.worst = _Candidate(sample, score.value)


class TrainingRows:
    """Selects each group's best completion or, with `pairs`, its best and its worst.

    A group's margin is its best score minus its worst. With no `min_margin`, any margin above 0 will do.
    """

    def __init__(
        self, pairs: bool, min_score: float | None, min_margin: float | None, group_size: int | None
    ) -> None:
        self.pairs = pairs
        self._min_score = min_score
        self._min_margin = min_margin
        self._group_size = group_size
        self._sample_counts: Counter[Hashable] = Counter()
        self._groups: dict[Hashable, _Group] = {}

    def add(self, samples: Sequence[Sample], scores: Sequence[Score]) -> None:
        for sample, score in zip(samples, scores, strict=True):
            for image in sample.images:
                # Parquet holds a picture as bytes, or as {"bytes": ..., "path": ...}.
                content = image.get("bytes") if isinstance(image, Mapping) else image
                if isinstance(content, bytes):
                    raise UsageError(
                        "--select writes JSON, which cannot hold pictures. Give their paths instead."
                    )
            key = group_in_run(sample)
            # A reward with a `group_size` splits the samples of one prompt into groups of that size.
            group_number = self._sample_counts[key] // self._group_size if self._group_size else 0
            self._sample_counts[key] += 1
            self._groups.setdefault((key, group_number), _Group()).add(sample, score)

    def outcomes(self) -> Counter[str | None]:
        """Count the groups by the reason for leaving them out. The key None counts the selected groups."""
        return Counter(map(self._reason_to_leave_out, self._groups.values()))

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield a row for each selected group."""
        selections = []
        for group in self._groups.values():
            if self._reason_to_leave_out(group) is None:
                assert group.best and group.worst
                selections.append((group.best, group.worst) if self.pairs else (group.best,))

        # A trainer takes the layout from the first row, so all rows get the same one.
        samples = [candidate.sample for selection in selections for candidate in selection]
        as_chat = not all(isinstance(s.prompt, str) and isinstance(s.completion, str) for s in samples)
        copied = [name for name in _COPIED_COLUMNS if any(s.info.get(name) is not None for s in samples)]

        for selection in selections:
            best = selection[0]
            prompt, reply = _prompt_and_reply(best.sample, as_chat)
            row: dict[str, Any]
            if self.pairs:
                worst = selection[-1]
                _, worst_reply = _prompt_and_reply(worst.sample, as_chat)
                row = {
                    "prompt": prompt,
                    "chosen": reply,
                    "rejected": worst_reply,
                    "chosen_score": best.value,
                    "rejected_score": worst.value,
                }
            else:
                row = {"prompt": prompt, "completion": reply, "score": best.value}
            yield row | {name: best.sample.info.get(name) for name in copied}

    def _reason_to_leave_out(self, group: _Group) -> str | None:
        best, worst = group.best, group.worst
        if group.has_failure:
            return "with a failure"
        if best is None or worst is None:
            return "skipped"
        if self._min_score is not None and _is_below(best.value, self._min_score):
            return "below --min-score"
        # A noisy scorer can give one text two scores.
        is_tie = is_flat((best.value, worst.value)) or best.sample.completion == worst.sample.completion
        if is_tie and (self.pairs or self._min_margin != 0):
            return NO_MARGIN
        if self._min_margin and _is_below(best.value - worst.value, self._min_margin):
            return "below --min-margin"
        if self.pairs and best.sample.prompt != worst.sample.prompt:
            return "with different prompts"
        return None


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
