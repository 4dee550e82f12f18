"""Replies judged against each other, or against the reference, in both orders."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, replace
from itertools import islice, pairwise
from statistics import fmean
from typing import Literal

from pydantic import PositiveInt

from rl_rewards.chat.messages import is_chat, without_repeat
from rl_rewards.core.audit_plan import AuditPlan
from rl_rewards.core.groups import digest
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import UsageError
from rl_rewards.rewards.judge.asking import Asking, failures_in, without_verdict
from rl_rewards.rewards.judge.prompt import as_text
from rl_rewards.rewards.judge.schedule import Pair, all_chances, schedule
from rl_rewards.rewards.judge.turns import is_silent
from rl_rewards.runtime.loop import in_thread

FLIPS = "flips"  # the part that holds the share of a reply's verdicts which flip with the order
USUAL_CALLS, CALLS_A_REPLY = 96, 6  # a group gets the larger, unless max_calls is set
AUDITED_PAIRS = 8  # a prompt


@settings
class Pairwise(Asking):
    """Scores a reply by its mean chance of beating the other replies to the same prompt, in a judge's eyes.

    It is for tasks where "which is better?" is easier to answer than "how good is it?". Each pair is judged
    in both orders, so that neither position gains. Scores run from 0 to 1, and a group's mean is 0.5.

    Args:
        judge: A `Judge`, whose `rubric` says what to compare by. Or any reward that gives the chance that
            the first of the two samples in `sample.info["pair"]` wins.
        against: "group" needs a trainer or a server that can gather whole groups. "reference" compares each
            reply with its row's reference instead, and works everywhere.
        template: Your own prompt. It has `{response_a}` and `{response_b}`, and asks for A or B.
        group_size: Split the samples of one prompt into groups of this size, in order.
        template_file: A file that holds the template.
        max_calls: The most questions to the judge for one group: by default 96, or 6 a reply if that is
            more. The pairs that do not fit are estimated from those that do.

    Example:
        >>> from rl_rewards import Judge, Pairwise, Sample
        >>> judge = Judge("Qwen/Qwen2.5-7B-Instruct", url="http://127.0.0.1:8000/v1", rubric="Be funny.")
        >>> reward = Pairwise(judge)
        >>> group = [Sample("Name my cat.", name) for name in ("Cat", "Chairman Meow", "Tom")]
        >>> scores = reward.score(group)  # doctest: +SKIP
    """

    against: Literal["group", "reference"] = "group"
    template: str | None = None
    group_size: PositiveInt | None = None
    _: KW_ONLY
    max_calls: PositiveInt | None = None

    def __post_init__(self) -> None:
        if self.against == "reference" and (self.group_size or self.max_calls):
            raise UsageError('Pairwise: group_size and max_calls are for against="group"')
        self._most_pairs(self.group_size or 2)
        self._set_task("pair", self.template)

    @property
    def scope(self) -> str:
        return "group" if self.against == "group" else "sample"

    @property
    def traits(self) -> Traits:
        return replace(
            self._asking_traits(),
            needs_reference=self._needs_reference or self.against == "reference",
            parts=[FLIPS],
            group_size=self.group_size,
            audit=self._audit_plan,
        )

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        return await (self._in_group if self.against == "group" else self._against_reference)(samples)

    async def _against_reference(self, samples: Sequence[Sample]) -> list[Score]:
        rivals = await in_thread(lambda: list(map(_reference_reply, samples)))
        pairs = [(sample, rival) for sample, rival in zip(samples, rivals, strict=True) if rival]
        duels = iter(await self._duels(pairs))
        return [next(duels) if rival else Score(None, "skipped", "no reference") for rival in rivals]

    async def _in_group(self, samples: Sequence[Sample]) -> list[Score]:
        most_pairs = self._most_pairs(len(samples))
        if self._needs_reference and not as_text(samples[0].reference).strip():
            return [Score(None, "skipped", "no reference")] * len(samples)
        keys = await in_thread(lambda: [None if is_silent(s) else digest(s.completion) for s in samples])
        # In the order of their hashes, so that who meets whom does not depend on the order of the group.
        order, replies = sorted(set(filter(None, keys))), dict(zip(keys, samples, strict=True))
        pairs = schedule(len(order), most_pairs)
        duels = await self._duels([(replies[order[a]], replies[order[b]]) for a, b in pairs])
        return await in_thread(_standings, keys, order, dict(zip(pairs, duels, strict=True)))

    async def _duels(self, pairs: Sequence[tuple[Sample, Sample]]) -> list[Score]:
        """The first one's chance of beating the second, as the mean over both orders."""
        ask = self._task.sent_with
        questions = await in_thread(lambda: [ask(p[0], pair=order) for p in pairs for order in (p, p[::-1])])
        answers = await self._chances(questions)
        return await in_thread(lambda: list(map(_duel, answers[::2], answers[1::2])))

    def _most_pairs(self, size: int) -> int:
        calls, fewest = self.max_calls or max(USUAL_CALLS, CALLS_A_REPLY * size), size * min(size - 1, 2)
        if calls < fewest:
            raise UsageError(f"Pairwise: a group of {size} needs max_calls of {fewest} or more, not {calls}")
        return calls // 2

    def _audit_plan(self, sample: Sample) -> AuditPlan:
        return AuditPlan(reference_is_answer=True, relative=self.against == "group", measure=self._flips)

    async def _flips(self, prompts: Sequence[Sequence[Sample]]) -> list[str]:
        pairs = [pair for replies in prompts for pair in islice(pairwise(replies), AUDITED_PAIRS)]
        if not (flips := _flips_in(await self._duels(pairs))):
            return []
        return [
            f"The verdict of '{self.__name__}' flips with the order in {sum(flips):,.0f} of {len(flips):,} "
            f"pairs ({fmean(flips):.0%}). Both orders are judged, so no position gains, but such a pair "
            "teaches little."
        ]


def _reference_reply(sample: Sample) -> Sample | None:
    """With no prompt, since one that opens the policy's thinking does not open the reference's."""
    if not (text := as_text(sample.reference)).strip():
        return None
    reply = without_repeat(sample.prompt, sample.reference) if is_chat(sample.reference) else text
    return Sample("", reply, prefill="")


def _duel(as_first: Score, as_second: Score) -> Score:
    """Each is the chance that the reply shown first wins."""
    if as_first.value is None or as_second.value is None:
        return without_verdict([as_first, as_second]) or as_first
    first, second = as_first.value, 1 - as_second.value
    parts = failures_in(as_first) | failures_in(as_second)
    if (first, second) != (0.5, 0.5):
        parts[FLIPS] = Score((first - 0.5) * (second - 0.5) < 0)
    reason = f"wins with P = {first:.3g} when first, and {second:.3g} when second"
    return Score((first + second) / 2, "ok", reason, parts)


def _standings(keys: Sequence[str | None], order: Sequence[str], duels: Mapping[Pair, Score]) -> list[Score]:
    """`keys` has each sample's reply, or None for an empty one. `order` numbers the distinct replies."""
    copies, rivals = Counter(keys), len(keys) - 1
    judged = {pair: duel.value for pair, duel in duels.items() if duel.value is not None}
    if not rivals:
        return [Score(0.5, "ok", "it has no rival")]
    scores: dict[str | None, Score] = {
        None: Score((copies[None] - 1) / 2 / rivals, "ok", "the response is empty")
    }
    for reply, chances in enumerate(all_chances(len(order), judged)):
        own = [duel for pair, duel in duels.items() if reply in pair]
        # Its chance against its own text is a half, which also counts the sample itself once.
        wins = (
            sum(chance * copies[key] for chance, key in zip(chances, order, strict=True)) - 0.5 + copies[None]
        )
        parts = {name: part for duel in own for name, part in failures_in(duel).items()}
        if flips := _flips_in(own):
            parts[FLIPS] = Score(fmean(flips))
        reason = f"wins {wins:.3g} of {rivals}; judged against {len(own)}"
        scores[order[reply]] = without_verdict(own) or Score(wins / rivals, "ok", reason, parts)
    return [scores[key] for key in keys]


def _flips_in(duels: Iterable[Score]) -> list[float]:
    return [duel.parts[FLIPS].value or 0 for duel in duels if FLIPS in duel.parts]
