"""From scored groups to rows for supervised or preference training, in TRL's layouts."""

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

_READ_BY_TRL = ("tools", "chat_template_kwargs", "image", "images")  # other columns could mislead a trainer


class _Candidate(NamedTuple):
    sample: Sample
    value: float


@dataclass
class _Extremes:
    """All that is kept of a group. Of equal scores, the first counts."""

    best: _Candidate | None = None
    worst: _Candidate | None = None
    failed: bool = False

    def add(self, sample: Sample, score: Score) -> None:
        self.failed |= score.status in ("failed", "masked")
        if score.value is None:
            return
        if not self.best or score.value > self.best.value:
            self.best = _Candidate(sample, score.value)
        if not self.worst or score.value < self.worst.value:
            self.worst = _Candidate(sample, score.value)


class TrainingRows:
    """Each group's best completion or, for `pairs`, its best and its worst.

    The margin is the best score minus the worst. With no `min_margin`, any above 0 will do.
    """

    def __init__(
        self, pairs: bool, min_score: float | None, min_margin: float | None, group_size: int | None
    ) -> None:
        self.pairs, self._min_score, self._min_margin = pairs, min_score, min_margin
        self._group_size = group_size
        self._seen: Counter[Hashable] = Counter()
        self._groups: dict[Hashable, _Extremes] = {}

    def add(self, samples: Sequence[Sample], scores: Sequence[Score]) -> None:
        for sample, score in zip(samples, scores, strict=True):
            if any(map(_is_stored_picture, sample.images)):
                raise UsageError(
                    "--select writes JSON, which cannot hold pictures. Give their paths instead."
                )
            key = group_in_run(sample)
            part = self._seen[key] // self._group_size if self._group_size else 0
            self._seen[key] += 1
            self._groups.setdefault((key, part), _Extremes()).add(sample, score)

    def outcomes(self) -> Counter[str | None]:
        """How many groups are left out for each reason. Those under None give a row."""
        return Counter(map(self._reason_to_leave_out, self._groups.values()))

    def rows(self) -> Iterator[dict[str, Any]]:
        """A trainer takes the layout from the first row, so all are laid out alike."""
        kept = [self._taken(g) for g in self._groups.values() if not self._reason_to_leave_out(g)]
        samples = [candidate.sample for taken in kept for candidate in taken.values()]
        chat = not all(isinstance(s.prompt, str) and isinstance(s.completion, str) for s in samples)
        carried = [name for name in _READ_BY_TRL if any(s.info.get(name) is not None for s in samples)]
        for taken in kept:
            best = next(iter(taken.values())).sample
            row: dict[str, Any] = {"prompt": _laid_out(best, chat)[0]}
            row |= {name: _laid_out(sample, chat)[1] for name, (sample, _) in taken.items()}
            row |= {f"{name}_score" if self.pairs else "score": value for name, (_, value) in taken.items()}
            yield row | {name: best.info.get(name) for name in carried}

    def _taken(self, group: _Extremes) -> dict[str, _Candidate]:
        assert group.best and group.worst
        return {"chosen": group.best, "rejected": group.worst} if self.pairs else {"completion": group.best}

    def _reason_to_leave_out(self, group: _Extremes) -> str | None:
        best, worst = group.best, group.worst
        if group.failed:
            return "with a failure"
        if not (best and worst):
            return "skipped"
        if self._min_score is not None and _below(best.value, self._min_score):
            return "below --min-score"
        # A noisy scorer can give one text two scores.
        is_tie = is_flat((best.value, worst.value)) or best.sample.completion == worst.sample.completion
        if is_tie and (self.pairs or self._min_margin != 0):
            return NO_MARGIN
        if self._min_margin and _below(best.value - worst.value, self._min_margin):
            return "below --min-margin"
        if self.pairs and best.sample.prompt != worst.sample.prompt:
            return "with different prompts"
        return None


def _is_stored_picture(image: Any) -> bool:
    """As Parquet holds one."""
    return isinstance(image.get("bytes") if isinstance(image, Mapping) else image, bytes)


def _below(value: float, least: float) -> bool:
    return value < least and not math.isclose(value, least)  # 0.3 - 0.1 is a little under 0.2


def _laid_out(sample: Sample, chat: bool) -> tuple[Text, Text]:
    """Its prompt and its whole reply, with the opening that a template or the prompt's last turn gave it."""
    if not chat:
        return sample.prompt, f"{read(sample).hidden_prefill}{sample.completion}"
    asked, messages = as_messages(sample.prompt, "user"), sample.messages
    cut = len(asked) - (bool(asked) and asked[-1]["role"] == "assistant")
    return messages[:cut], messages[cut:] or as_messages("", "assistant")
