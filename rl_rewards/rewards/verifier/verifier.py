"""The reward that checks a final answer against a reference."""

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from itertools import takewhile
from typing import Annotated, Any

from pydantic import Field

from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import FatalError, excerpt
from rl_rewards.rewards.verifier.compare.answers import Verdict, compare
from rl_rewards.rewards.verifier.compare.choices import (
    compare_choices,
    expected_letters,
    labelled_value,
    option_with_value,
    options_in,
)
from rl_rewards.rewards.verifier.compare.question import as_asked, misses_the_question
from rl_rewards.rewards.verifier.compare.values import Leeway
from rl_rewards.rewards.verifier.extract.choice import Answer, NoAnswer, final_answer
from rl_rewards.rewards.verifier.extract.prose import Kind, Reply
from rl_rewards.rewards.verifier.extract.turn import ends_on, own_words
from rl_rewards.rewards.verifier.reference import kind_of, reference_answers
from rl_rewards.runtime.loop import in_thread

_PROSE = re.compile(r"^\D*[a-z]{4} [a-z]{2}\D*$")  # an option that need not be parsed to know


@settings
class Verifier(Reward):
    """Checks a reply's final answer against the sample's reference: 1.0 if they are equal, else 0.0.

    It is for questions with one right answer: a number, a formula, a set, an option's letter or a few words.
    It finds the answer after the thinking, in a box or in prose, and compares values rather than spellings.
    A sample with no reference is skipped.

    Args:
        strict: Pay only for an answer that is marked, as with `\\boxed{}`, `<answer>` or "Answer:".
        tolerance: The relative error allowed where either side has a decimal point. At 0.001, 3.14 is pi.
        rounded_references: Accept an answer that rounds to a decimal reference, such as 5/12 for 0.42.
        extract: Your own way to find the answer: a function from a `Sample` to its text, or to None.

    Example:
        >>> from rl_rewards import Sample, Verifier
        >>> replies = ["The answer is 0.5.", "The answer is 2."]
        >>> scores = Verifier().score([Sample("Halve 1.", reply, reference="1/2") for reply in replies])
        >>> [score.value for score in scores]
        [1.0, 0.0]
    """

    scope = "sample"
    traits = Traits(needs_reference=True, parts=())

    _: KW_ONLY
    strict: bool = False
    tolerance: Annotated[float, Field(ge=0, lt=1)] = 0.0
    rounded_references: bool = False
    extract: Callable[[Sample], Any] | None = None

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        cancelled = threading.Event()
        wanted = takewhile(lambda _: not cancelled.is_set(), samples)
        try:
            return await in_thread(list, map(self._score, wanted))
        finally:
            cancelled.set()

    def _score(self, sample: Sample) -> Score:
        asked = sample.question.strip()
        references = reference_answers(sample.reference, asked)
        if not references:
            return Score(None, "skipped", "no reference")
        try:
            extracted = self.extract and _own_answer(self.extract(sample))
        except FatalError:
            raise
        except Exception as error:
            return Score.failed(error)
        options = options_in(asked)
        reply = "" if self.extract else own_words(sample.final_text, asked)  # ours is no fallback for theirs
        scores = []
        for reference in references:
            letters = expected_letters(reference, options)
            try:
                answer = extracted or self._find(
                    Reply(reply, _kinds(reference, letters, options), asked), reference
                )
            except NoAnswer as reason:
                scores.append(Score(0.0, reason=str(reason)))
                continue
            scores.append(self._against(answer, reference, letters, asked, options))
            if scores[-1].value:
                return scores[-1]
        return scores[0]

    def _find(self, reply: Reply, reference: str) -> Answer:
        if ends_on(reply.text, reference, self.strict):
            return Answer([reference], "word for word")
        return final_answer(reply, self.strict)

    def _against(
        self, answer: Answer, reference: str, letters: str, asked: str, options: Mapping[str, str]
    ) -> Score:
        values, leeway = answer.values, Leeway(self.tolerance, self.rounded_references)
        if letters := letters or option_with_value(values, reference, options, leeway):
            matches, why = compare_choices(values, letters, options, leeway)
        else:
            matches, why = _compare_values(values, reference, asked, leeway, bool(options))
        given, verb = excerpt(", ".join(values), 120), "matches" if matches else "does not match"
        return Score(
            float(matches), reason=f"{given} {verb} {excerpt(reference, 120)}: {why} ({answer.source})"
        )


def _own_answer(found: object) -> Answer | None:
    """What a user's `extract` returned."""
    if not isinstance(found, str | int | float | None):
        raise TypeError(f"extract must return the answer's text or None, not {excerpt(found, 80)}")
    text = "" if found is None else str(found).strip()
    return Answer([text], "extract") if text else None


def _compare_values(
    values: list[str], reference: str, asked: str, leeway: Leeway, has_options: bool
) -> Verdict:
    answer = ", ".join(values)
    verdict = compare(answer, as_asked(answer, reference, asked), leeway)
    if not has_options:
        if not verdict.matches and (value := labelled_value(answer)):
            verdict = compare(value, reference, leeway)
        if verdict.matches and (why := misses_the_question(answer, reference, asked)):
            return Verdict(False, why)
    if verdict.matches or len(values) == 1:
        return verdict
    return Verdict(False, f"it gives several answers, and {verdict.why}")


def _kinds(reference: str, letters: str, options: Mapping[str, str]) -> tuple[Kind, ...]:
    """The sorts of answer to look for, the likeliest first."""
    if letters:
        value = options.get(letters, "")
        is_prose = _PROSE.search(value) or (value and kind_of(value) == "text")
        return ("choice", "text") if is_prose else ("choice", "math", "text")
    kind = kind_of(reference)
    if kind == "text":
        return ("choice", "text") if options else ("text",)
    return (kind, "choice", "text") if options else (kind, "text")
