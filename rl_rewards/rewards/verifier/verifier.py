"""The reward that checks a final answer against a reference."""

import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

from pydantic import Field

from rl_rewards.core.audit_plan import AuditPlan
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import FatalError, excerpt
from rl_rewards.rewards.finished import no_answer
from rl_rewards.rewards.verifier.compare.answers import SAME_TEXT, Verdict, compare
from rl_rewards.rewards.verifier.compare.choices import (
    compare_choices,
    options_in,
    picked_letter_with_value,
    value_after_label,
)
from rl_rewards.rewards.verifier.compare.equations import assignments
from rl_rewards.rewards.verifier.compare.literal import compare_names, compare_range, compare_sequence
from rl_rewards.rewards.verifier.compare.values import Tolerance
from rl_rewards.rewards.verifier.expected import CHOICE_COLUMNS, Expected, expected_answers, indexed_option
from rl_rewards.rewards.verifier.extract.selection import (
    Answer,
    NoAnswer,
    clean_reply,
    final_answer,
    is_verbatim_answer,
)
from rl_rewards.rewards.verifier.extract.spans import Reply
from rl_rewards.rewards.verifier.limits import MAX_STATEMENT
from rl_rewards.rewards.verifier.parse.parser import parse
from rl_rewards.rewards.verifier.words import SCALES
from rl_rewards.runtime.loop import in_thread

# In answers and references
_CALCULATION = re.compile(  # 3+4, 5!, 2x=6
    r"[\w)}](?:[-+*/×÷^]|\\times|\\cdot|\\div)(?!\{\\(?:text|math|circ)|\\(?:text|math|circ))[\w({\\]"
    r"|\d!|\d[a-z].*[<>=]"
)
_FRACTION = re.compile(r"-?\d+/\d+")
_SCALE_WORD = re.compile(rf"(?i)({'|'.join(SCALES)})s?\b")
_INTEGRATION_CONSTANT = re.compile(r"\+ ?([cC])[$ ]*$")

# In questions
_ASKS_IN_SCALE = re.compile(rf"\b(?:how many|number of|in) ({'|'.join(SCALES)})")
# This pattern reads text from which the spaces have been removed.
_ASKS_FOR = re.compile(r"(?i)(?:find|compute|evaluate|determine|whatis|valueof|求)(?:\\\()?$")
_FORMULA_GOES_ON = re.compile(r"[-+*/^=\d]")
_ASKS_FOR_RANGE = re.compile(
    r"(?i)interval|inequality|\brange\b|domain|(?:in|de)creasing|converge|区间|范围|解集"
    r"|solve[^=]*(?:[<>≤≥]|\\[lg][eqt])"
)


@settings
class Verifier(Reward):
    """Checks a reply's final answer against the sample's reference: 1.0 if they are equal, else 0.0.

    It is for questions with one right answer: a number, a formula, a set, an option's letter or a few words.
    It finds the answer after the thinking, in a box or in prose, and compares values rather than spellings.
    Of a reply that was cut off, only a marked and complete answer counts.
    A sample with no reference is skipped.

    Args:
        strict: Pay only for an answer that is marked, as with `\\boxed{}`, `<answer>` or "Answer:". A bare
            "It is 7." then scores 0.
        tolerance: The relative error allowed where either side has a decimal point. At 0.001, 3.14
            matches pi, but 10001 still does not match 10000.
        rounded_references: Accept an answer that rounds to a decimal reference, such as 5/12 for 0.42. The
            reference must have at least two significant digits.
        extract: Your own way to find the answer, in place of the search and of `strict`. It is a function
            from a `Sample` to the answer's text, or to None, which scores 0. In a config, write
            `my_file.py:my_function`.

    Example:
        >>> from rl_rewards import Sample, Verifier
        >>> replies = ["The answer is 0.5.", "The answer is 2."]
        >>> scores = Verifier().score([Sample("Halve 1.", reply, reference="1/2") for reply in replies])
        >>> [score.value for score in scores]
        [1.0, 0.0]
    """

    scope = "sample"

    _: KW_ONLY
    strict: bool = False
    tolerance: Annotated[float, Field(ge=0, lt=1)] = 0.0
    rounded_references: bool = False
    extract: Callable[[Sample], Any] | None = None

    @property
    def traits(self) -> Traits:
        return Traits(needs_reference=True, parts=(), row_columns=CHOICE_COLUMNS, audit=_audit_plan)

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        cancelled = threading.Event()

        def scores() -> Iterator[Score]:
            for sample in samples:
                if cancelled.is_set():  # A thread cannot be interrupted, so it checks between samples.
                    break
                yield self._score(sample)

        try:
            # A finished generator lets go of the samples, even while the worker thread still holds it.
            return await in_thread(list, scores())
        finally:
            cancelled.set()

    def _score(self, sample: Sample) -> Score:
        question = sample.question.strip()
        reference, options = _reference_and_options(sample, question)
        references = expected_answers(reference, question, options)
        if not references:
            return Score(None, "skipped", "no reference")

        extracted = None
        if self.extract:
            try:
                extracted = _to_answer(self.extract(sample))
            except FatalError:
                raise
            except Exception as error:
                return Score.failed(error)
            text = ""  # If the user's function finds nothing, the reply is not searched in its place.
        else:
            text = clean_reply(sample.final_text, question)

        is_cut_off = bool(sample.truncated)
        may_be_verbatim = not is_cut_off or text.endswith("</answer>")
        misses = []
        for expected in references:
            try:
                if extracted:
                    answer = extracted
                elif may_be_verbatim and is_verbatim_answer(text, expected.text, self.strict):
                    answer = Answer([expected.text], "word for word")
                else:
                    answer = final_answer(Reply(text, expected.to_find, question), self.strict, is_cut_off)
            except NoAnswer as reason:
                misses.append(no_answer(sample, str(reason)))
                continue
            score = self._compare(answer, expected, question, options)
            if score.value:
                return score
            misses.append(score)
        return misses[0]

    def _compare(
        self, answer: Answer, expected: Expected, question: str, options: Mapping[str, str]
    ) -> Score:
        """Score an answer against one reference, by the kind of answer that is wanted."""
        tolerance = Tolerance(self.tolerance, self.rounded_references)
        given, reference, letters = ", ".join(answer.values), expected.text, expected.letters
        if options and not letters:  # The reference may be the value of the option that the answer names.
            letters = picked_letter_with_value(answer.values, reference, options, tolerance)
        if letters:
            matches, reason = compare_choices(answer.values, letters, options, tolerance)
        elif expected.kind == "name":
            matches, reason = compare_names(given, reference)
        elif expected.kind == "range":
            matches, reason = compare_range(given, reference, tolerance)
        elif expected.kind == "sequence":
            matches, reason = compare_sequence(given, reference, tolerance, "math" not in expected.to_find)
        else:
            matches, reason = _compare_values(answer.values, reference, question, tolerance, bool(options))
        verb = "matches" if matches else "does not match"
        reason = f"{excerpt(given, 120)} {verb} {excerpt(reference, 120)}: {reason} ({answer.source})"
        return Score(float(matches), reason=reason)


def _reference_and_options(sample: Sample, question: str) -> tuple[Any, Mapping[str, str]]:
    options = options_in(question)
    return (indexed_option(sample, options) if sample.info else None) or (sample.reference, options)


def _audit_plan(sample: Sample) -> AuditPlan | None:
    """An option's index is no answer that a reply could give, so the audit is told the letter."""
    indexed = indexed_option(sample, options_in(sample.question.strip()))
    if indexed is None:
        return None
    letter = indexed[0]
    other = "B" if letter == "A" else "A"
    return AuditPlan(right=f"\\boxed{{{letter}}}", wrong=f"\\boxed{{{other}}}", reference_is_answer=False)


def _to_answer(found: object) -> Answer | None:
    """Check and convert what a user's `extract` returned."""
    if not isinstance(found, str | int | float | None):
        raise TypeError(f"extract must return the answer's text or None, not {excerpt(found, 80)}")
    text = "" if found is None else str(found).strip()
    return Answer([text], "extract") if text else None


def _compare_values(
    values: list[str], reference: str, question: str, tolerance: Tolerance, has_options: bool
) -> Verdict:
    """Compare the answer's values with a reference that names no option, in the light of the question."""
    answer = ", ".join(values)
    if answer == reference:  # This is the usual case, and nothing in the question can change it.
        return SAME_TEXT
    verdict = compare(answer, _reference_as_asked(answer, reference, question), tolerance)
    if not has_options:
        if not verdict.matches:
            unlabelled = value_after_label(answer)
            if unlabelled:
                verdict = compare(unlabelled, reference, tolerance)
        if verdict.matches and _restates_question(answer, reference, question):
            return Verdict(False, "it restates the question")
        if verdict.matches and _gives_only_endpoints(answer, reference, question):
            return Verdict(False, "it gives two values for an interval")
    if not verdict.matches and len(values) > 1:
        return Verdict(False, f"it gives several answers, and {verdict.reason}")
    return verdict


def _reference_as_asked(answer: str, reference: str, question: str) -> str:
    """Rewrite the reference in the answer's form, where the question allows that form."""
    # The constant of integration may be c or C.
    expected_constant = _INTEGRATION_CONSTANT.search(reference[-20:])
    if expected_constant:
        given_constant = _INTEGRATION_CONSTANT.search(answer[-20:])
        if given_constant:
            before, _, after = reference.rpartition(expected_constant[1])
            reference = before + given_constant[1] + after

    # After "Find x + y", the reference "x + y = 8" means 8.
    if "=" in reference and "=" not in answer:
        name, _, value = reference.replace("$", "").partition("=")
        asked = _without_spaces(question[-MAX_STATEMENT:])
        before, found, after = asked.rpartition(_without_spaces(name) or "=")
        if found and _ASKS_FOR.search(before[-12:]) and not _FORMULA_GOES_ON.match(after):
            return value

    # After "How many dozen?", the reference 5 means 5 dozen.
    scale = _SCALE_WORD.search(answer)
    if scale and not _SCALE_WORD.search(reference):
        asked_scales = _ASKS_IN_SCALE.findall(question[-200:].lower())
        if scale[1].lower() in asked_scales:
            return f"{reference} {scale[1]}"
    return reference


def _restates_question(answer: str, reference: str, question: str) -> bool:
    """Return whether the answer copies the task: "3 + 4" for "What is 3 + 4?"."""
    answer = _without_spaces(answer)
    if not _CALCULATION.search(answer[:200]) or answer not in _without_spaces(question):
        return False
    if _FRACTION.fullmatch(answer) and not reference.lstrip("-").isdigit():
        return False  # A fraction is a value, unless the task was to divide it out.
    # The question may hold the right answer. Then the reference, or one side of it, has the same symbols.
    symbols = _digits_and_variables(answer)
    return all(symbols != _digits_and_variables(form) for form in (reference, *reference.split("=")))


def _gives_only_endpoints(answer: str, reference: str, question: str) -> bool:
    """Return whether the answer is a list such as "-2, 6", where the question asks for an interval."""
    if "," not in reference or not _ASKS_FOR_RANGE.search(question[-MAX_STATEMENT:]):
        return False
    given, expected = parse(answer), parse(reference)
    if not expected or expected.kind != "()" or len(expected.args) != 2:
        return False
    if not given or given.kind != "list":
        return False
    is_inequality = re.search(r"[<>]|\\[lg]", answer)
    return not is_inequality and not assignments(given)


def _without_spaces(text: str) -> str:
    return "".join(text.replace("$", "").split())


def _digits_and_variables(text: str) -> list[str]:
    """Return the digits and letters outside LaTeX commands. They are sorted, so x + 1 equals 1 + x."""
    without_commands = re.sub(r"\\[a-zA-Z]+", "", text)
    return sorted(re.findall(r"[\da-zA-Z]", without_commands))
