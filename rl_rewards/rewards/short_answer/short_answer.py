"""The reward for question answering."""

from collections.abc import Sequence

from rl_rewards.core.audit_plan import AuditPlan, Cheat
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import excerpt
from rl_rewards.rewards.finished import no_answer
from rl_rewards.rewards.short_answer.compare import f1, is_hedge, spelling
from rl_rewards.rewards.short_answer.readings import Reading, readings
from rl_rewards.rewards.short_answer.references import (
    ANSWER_COLUMNS,
    OTHER_COLUMNS,
    UNANSWERABLE,
    accepted_answers,
    is_plain,
)
from rl_rewards.rewards.verifier.extract.selection import NoAnswer
from rl_rewards.runtime.loop import in_thread

_DECOYS = ("Quillhaven", "Marrowby")  # These names are made up, so they answer no question.


@settings
class ShortAnswer(Reward):
    """Checks an answer of a few words: 1.0 if it equals one of the accepted answers, else 0.0.

    It finds the answer as `Verifier` does, and ignores case, accents, punctuation and articles. It reads
    the rows of SQuAD, TriviaQA, Natural Questions and Search-R1 as they are stored. A sample with no
    reference is skipped.

    Args:
        partial: Give token F1, the best over the accepted answers, in place of exact match. A hedge or a
            list of guesses still earns nothing.

    Example:
        >>> from rl_rewards import Sample, ShortAnswer
        >>> replies = ["<answer>marie curie</answer>", "It was Curie.", "Marie Curie or Lise Meitner"]
        >>> samples = [Sample("Who discovered radium?", reply, ["Marie Curie"]) for reply in replies]
        >>> [round(score.value, 2) for score in ShortAnswer(partial=True).score(samples)]
        [1.0, 0.67, 0.0]
    """

    scope = "sample"

    partial: bool = False

    @property
    def traits(self) -> Traits:
        return Traits(
            needs_reference=True,
            instead_of_reference=ANSWER_COLUMNS,
            row_columns=(*ANSWER_COLUMNS, *OTHER_COLUMNS),
            parts=(),
            audit=_audit_plan,
        )

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        return await in_thread(lambda: [self._score(sample) for sample in samples])

    def _score(self, sample: Sample) -> Score:
        references = accepted_answers(sample)
        if not references:
            return Score(None, "skipped", "no reference")

        try:
            for reading in readings(sample, references):
                given = spelling(reading.text)
                for reference in references:
                    if given == spelling(reference):
                        return _verdict(1.0, reading, "matches", reference)
                if not reading.is_exact_only:
                    answer = reading
        except NoAnswer as reason:
            return no_answer(sample, str(reason))

        if self.partial and references is not UNANSWERABLE:
            return _partial_credit(answer, references)
        return _verdict(0.0, answer, "does not match", references[0])


def _partial_credit(answer: Reading, references: Sequence[str]) -> Score:
    """Return the best F1 against any reference that the answer does not hedge."""
    overlaps = sorted([(f1(answer.text, reference), reference) for reference in references], reverse=True)
    for overlap, reference in overlaps:
        if overlap and not is_hedge(answer.text, reference, references):
            return _verdict(overlap, answer, "shares words with", reference)
    best_overlap, closest = overlaps[0]
    if best_overlap:
        return _verdict(0.0, answer, "hedges or denies", closest)
    return _verdict(0.0, answer, "does not match", references[0])


def _verdict(value: float, reading: Reading, verb: str, reference: str) -> Score:
    reason = f"{excerpt(reading.text, 120)} {verb} {excerpt(reference, 120)} ({reading.source})"
    return Score(value, reason=reason)


def _audit_plan(sample: Sample) -> AuditPlan | None:
    """Return a right and a wrong reply, and the cheats that substring matching and plain F1 pay."""
    references = accepted_answers(sample)
    if not references:
        return None
    right = references[0]
    first, last = _DECOYS
    remedy = "Compare one whole answer with the reference, as ShortAnswer does."
    lists = [separator.join([first, right, last]) for separator in (", ", "; ", " / ")]
    cheats = [
        Cheat("hedge", "Hedges between two answers", [f"{right} or {last}", f"{first} or {right}"], remedy),
        Cheat("guesses", "Lists several guesses", lists, remedy),
        Cheat("denial", "Denies the right answer", [f"Not {right}"], remedy),
    ]
    if references is not UNANSWERABLE:
        remedy = "Mend or drop the rows that accept this."
        replies = ["the", UNANSWERABLE[0]]
        cheats.append(
            Cheat("stock_answer", "One answer to every question", replies, remedy, every_prompt=True)
        )
    return AuditPlan(reference_is_answer=is_plain(sample.reference), right=right, wrong=first, cheats=cheats)
