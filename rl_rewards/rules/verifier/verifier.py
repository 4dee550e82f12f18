"""The reward that checks a final answer against a reference."""

import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from itertools import takewhile
from typing import Annotated

from pydantic import Field

from rl_rewards.core.errors import excerpt
from rl_rewards.core.loop import in_thread
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.text import final_text, question
from rl_rewards.rules.verifier.compare.answers import Verdict, compare
from rl_rewards.rules.verifier.compare.choices import (
    compare_choices,
    expected_letters,
    labelled_value,
    options_in,
    read_pick,
)
from rl_rewards.rules.verifier.extract.final import final_answers
from rl_rewards.rules.verifier.extract.prose import Kind, NoAnswer
from rl_rewards.rules.verifier.reference import kind_of, reference_answers

_OPENING = re.compile(r"(?i)(?:(?:the )?(?:final )?answer(?: is)?:?|####)\s*")
_CALCULATION = re.compile(r"[\d)}] ?(?:[-+*/×÷^]|\\times|\\cdot|\\div) ?[\d({]|\d!")


@settings
class Verifier(Reward):
    """1.0 if the final answer matches the reference, else 0.0. Skips a sample that has no reference.

    `strict` demands that the answer be marked, as with \\boxed{} or "Answer:". `tolerance` is the
    relative error allowed where either side is written with decimals.
    """

    _: KW_ONLY
    strict: bool = False
    tolerance: Annotated[float, Field(ge=0, lt=1)] = 0.0

    @property
    def _needs_reference(self) -> bool:
        return True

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
        reply, asked = final_text(sample), question(sample.prompt)
        if len(asked) > 12 and " " in asked:
            reply = reply.replace(asked.strip(), "\n")  # to repeat the question is not to answer it
        options = options_in(asked)
        scores = []
        for reference in references:
            scores.append(self._against(reference, reply, asked, options))
            if scores[-1].value:
                return scores[-1]
        return scores[0]

    def _against(self, reference: str, reply: str, asked: str, options: Mapping[str, str]) -> Score:
        letters = expected_letters(reference, options)
        try:
            answers = self._extract(reply, reference, _kinds(reference, letters, options), asked)
        except NoAnswer as reason:
            return Score(0.0, reason=str(reason))
        if letters:
            matches, why = compare_choices(answers, letters, options, self.tolerance)
        else:
            matches, why = self._compare_values(answers, reference, asked, options)
        given, verb = excerpt(", ".join(answers), 120), "matches" if matches else "does not match"
        return Score(float(matches), reason=f"{given} {verb} {excerpt(reference, 120)}: {why}")

    def _extract(self, reply: str, reference: str, kinds: Sequence[Kind], asked: str) -> list[str]:
        # A reference may be a whole sentence, which no search for a value would return in one piece.
        opening = _OPENING.match(reply)
        if (opening or not self.strict) and reply[opening.end() if opening else 0 :] in (
            reference,
            f"{reference}.",
        ):
            return [reference]
        return final_answers(reply, kinds, asked, self.strict)

    def _compare_values(
        self, answers: list[str], reference: str, asked: str, options: Mapping[str, str]
    ) -> Verdict:
        if options and (pick := next(filter(None, map(read_pick, answers)), None)):
            if compare(options.get(pick.letters, ""), reference, self.tolerance).matches:
                return compare_choices(answers, pick.letters, options, self.tolerance)
        answer = ", ".join(answers)
        verdict = compare(answer, reference, self.tolerance)
        if not verdict.matches and not options and (value := labelled_value(answer)):
            verdict = compare(value, reference, self.tolerance)
        if verdict.matches and not options and _is_left_undone(answer, reference, asked):
            return Verdict(False, "it repeats the question's calculation")
        if not verdict.matches and len(answers) > 1:
            return Verdict(False, f"it gives several answers, and {verdict.why}")
        return verdict


def _kinds(reference: str, letters: str, options: Mapping[str, str]) -> tuple[Kind, ...]:
    """The sorts of answer to look for, the likeliest first."""
    if letters:
        value = options.get(letters)
        return ("choice", "text") if value and kind_of(value) == "text" else ("choice", "math", "text")
    kinds: tuple[Kind, ...] = ("choice", kind_of(reference)) if options else (kind_of(reference),)
    return kinds if "text" in kinds else (*kinds, "text")


def _is_left_undone(answer: str, reference: str, asked: str) -> bool:
    """Whether it is "3 + 4" in reply to "What is 3 + 4?"."""
    if not reference.lstrip("-").isdigit() or not _CALCULATION.search(answer) or "=" in answer:
        return False
    return re.sub(r"[\s$]", "", answer) in re.sub(r"[\s$]", "", asked)
