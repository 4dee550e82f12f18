"""One question to a judge, and how its prompt is shortened when it does not fit."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from rl_rewards.chat.quoting import MIN_CUT_CHARS
from rl_rewards.core.sample import Sample
from rl_rewards.rewards.judge.images import Pictures
from rl_rewards.rewards.judge.labels import Labels
from rl_rewards.rewards.judge.placeholders import OF_A_PAIR, OF_A_RESPONSE
from rl_rewards.rewards.judge.prompt import Messages, Prompt
from rl_rewards.rewards.judge.turns import Passage, size_of

TOO_LONG = "the template and the reference are too long for the judge, even with the rest cut short"

_WRITTEN = (*OF_A_RESPONSE, *OF_A_PAIR)  # the fields that hold what the policy wrote
_ASKED = ("question", "conversation")
_SMALL = 2_000  # characters


class Draft(NamedTuple):
    """A case, cut to some length."""

    case: "Case"
    limits: Mapping[str, int]
    note: str

    def messages(self) -> Messages:
        return self.case.prompt.messages(self.case.passages(), self.limits)


class Case:
    """One sample's prompt. It keeps no long text, so that a batch of any size can wait its turn."""

    def __init__(self, prompt: Prompt, labels: Labels, sample: Sample, with_images: bool = False) -> None:
        self.prompt, self.labels, self.sample = prompt, labels, sample
        self.pictures = Pictures(images) if with_images and (images := sample.images) else None
        passages = prompt.passages(sample)
        self._sizes = {field: size_of(passage) for field, passage in passages.items()}
        self._kept = passages if sum(self._sizes.values()) <= _SMALL else None
        self.blank = [f for f, passage in passages.items() if not any(p.text.strip() for p in passage)]
        shown = [field for field in OF_A_RESPONSE if field in passages]
        self.is_empty = all(f in self.blank for f in shown)
        self.digests = {field: _digest(passage) for field, passage in passages.items()}
        self.key = (prompt, self.pictures, *self.digests.values())  # equal for equal prompts

    @property
    def is_small(self) -> bool:
        return self._kept is not None and self.pictures is None

    @property
    def size(self) -> int:
        return sum(self._sizes.values())

    @property
    def prefix_key(self) -> str:
        """Equal for the prompts of a group, so that they go to the replica that has their prefix cached."""
        return "".join(self.digests.get(field, b"").hex() for field in (*_ASKED, "reference"))

    def passages(self) -> Mapping[str, Passage]:
        return self._kept or self.prompt.passages(self.sample)

    def drafts(self) -> Iterator[Draft]:
        """The whole prompt, then ever shorter ones.

        What the policy wrote is halved down to `MIN_CUT_CHARS` characters, and only then what it was asked.
        """
        limits = dict.fromkeys(_WRITTEN, self.prompt.max_response_chars)
        yield self._draft(limits)
        for fields in (_WRITTEN, _ASKED):
            longest = max(self._sizes.get(field, 0) for field in fields)
            limit = min(longest, limits.get(fields[0], longest))
            while limit > MIN_CUT_CHARS:
                limit = max(limit // 2, MIN_CUT_CHARS)
                limits |= dict.fromkeys(fields, limit)
                yield self._draft(limits)

    def _draft(self, limits: Mapping[str, int]) -> Draft:
        cuts = {field: limit for field, limit in limits.items() if limit < self._sizes.get(field, 0)}
        notes = (f"{field} cut from {self._sizes[field]:,} to {cuts[field]:,} characters" for field in cuts)
        return Draft(self, cuts, "; ".join(notes))


def _digest(passage: Passage) -> bytes:
    hashed = hashlib.sha256()
    for piece in passage:
        hashed.update(f"{piece.before}{len(piece.text)}:{piece.text}".encode(errors="surrogatepass"))
    return hashed.digest()
