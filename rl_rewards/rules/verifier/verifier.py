"""The reward that checks a final answer against a reference."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from itertools import takewhile
from typing import Annotated

from pydantic import Field

from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import excerpt
from rl_rewards.rules.verifier.compare.answers import Verdict, compare
from rl_rewards.rules.verifier.compare.choices import (
    compare_choices,
    expected_letters,
    labelled_value,
    option_with_value,
    options_in,
)
from rl_rewards.rules.verifier.compare.question import restates
from rl_rewards.rules.verifier.extract.final import ends_on, final_answers
from rl_rewards.rules.verifier.extract.prose import Kind, NoAnswer
from rl_rewards.rules.verifier.extract.turn import own_answer
from rl_rewards.rules.verifier.reference import kind_of, reference_answers
from rl_rewards.runtime.loop import in_thread


@settings
class Verifier(Reward):
    """1.0 if the final answer matches the reference, else 0.0. Skips a sample that has no reference.

    `strict` demands that the answer be marked, as with \\boxed{} or "Answer:". `tolerance` is the
    relative error allowed where either side is written with decimals.
    """

    scope = "sample"
    traits = Traits(needs_reference=True, parts=())

    _: KW_ONLY
    strict: bool = False
    tolerance: Annotated[float, Field(ge=0, lt=1)] = 0.0

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        cancelled = threading.Event()
        wanted = takewhile(lambda _: not cancelled.is_set(), samples)
        try:
            return await in_thread(list, map(self._score, wanted))
        finally:
            cancelled.set()

    def _score(self, sample: Sample) -> Score:
        references = reference_answers(sample.reference)
        if not references:
            return Score(None, "skipped", "no reference")
        reply, asked = sample.final_text, sample.question.strip()
        if len(asked) > 12:
            reply = reply.replace(asked, "\n")  # to repeat the question is not to answer it
        reply, options = own_answer(reply), options_in(asked)
        scores = []
        for reference in references:
            scores.append(self._against(reference, reply, asked, options))
            if scores[-1].value:
                return scores[-1]
        return scores[0]

    def _against(self, reference: str, reply: str, asked: str, options: Mapping[str, str]) -> Score:
        letters = expected_letters(reference, options)
        kinds = _kinds(reference, letters, options)
        try:
            verbatim = ends_on(reply, reference, self.strict)
            answers = [reference] if verbatim else final_answers(reply, kinds, asked, self.strict)
        except NoAnswer as reason:
            return Score(0.0, reason=str(reason))
        if letters := letters or option_with_value(answers, reference, options, self.tolerance):
            matches, why = compare_choices(answers, letters, options, self.tolerance)
        else:
            matches, why = self._compare_values(answers, reference, asked, options)
        given, verb = excerpt(", ".join(answers), 120), "matches" if matches else "does not match"
        return Score(float(matches), reason=f"{given} {verb} {excerpt(reference, 120)}: {why}")

    def _compare_values(
        self, answers: list[str], reference: str, asked: str, options: Mapping[str, str]
    ) -> Verdict:
        answer = ", ".join(answers)
        verdict = compare(answer, reference, self.tolerance)
        if not options:
            if not verdict.matches and (value := labelled_value(answer)):
                verdict = compare(value, reference, self.tolerance)
            if verdict.matches and restates(answer, reference, asked):
                return Verdict(False, "it restates the question")
        if verdict.matches or len(answers) == 1:
            return verdict
        return Verdict(False, f"it gives several answers, and {verdict.why}")


def _kinds(reference: str, letters: str, options: Mapping[str, str]) -> tuple[Kind, ...]:
    """The sorts of answer to look for, the likeliest first."""
    if letters:
        value = options.get(letters)
        return ("choice", "text") if value and kind_of(value) == "text" else ("choice", "math", "text")
    kind = kind_of(reference)
    if kind == "text":
        return ("choice", "text") if options else ("text",)
    return (kind, "choice", "text") if options else (kind, "text")
