"""Reads a row's accepted answers, in the layouts of SQuAD, TriviaQA, Natural Questions and Search-R1."""

import re
from collections.abc import Mapping
from numbers import Number
from typing import Any

from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.rewards.stored import is_padding, unpacked
from rl_rewards.rewards.verifier import reference_answers
from rl_rewards.rewards.verifier.limits import MAX_ANSWER

ANSWER_COLUMNS = ("answers", "golden_answers", "annotations")
OTHER_COLUMNS = ("is_impossible", "document_text", "document_tokens")

# SQuAD 2's own script wants an empty reply where the passage has no answer. That would pay a policy for
# writing nothing, so the reply must say so.
UNANSWERABLE = ["unanswerable", "no answer", "not answerable", "cannot be answered"]

_TRIVIA_QA_KEYS = ("value", "aliases", "normalized_aliases", "normalizedaliases", "humananswers")
_COLLECTIONS = (list, tuple, set, frozenset)
_YES_OR_NO = {"YES": "yes", "NO": "no", 1: "yes", 0: "no"}
# A table's cell holds a list or an object as JSON, or as Python prints it. "[1, 2]" is an answer.
_PRINTED = re.compile(r"""\s*(?:\[\s*\]\s*$|\[\s*["'].*\]\s*$|(?:\[\s*)?\{\s*["']\w+["']:)""", re.DOTALL)


def accepted_answers(sample: Sample) -> list[str]:
    """Return a row's answers, the main one first. A row with no reference has none."""
    stored = sample.reference
    if stored is None:
        cells = (sample.info.get(name) for name in ANSWER_COLUMNS)
        stored = next((cell for cell in cells if not is_padding(cell)), None)
    try:
        answers = _answers_in(_decoded(stored), sample.info)
    except ValueError as error:
        raise UsageError(
            f"ShortAnswer cannot read the reference {excerpt(stored, 120)} of the row for "
            f"{excerpt(sample.question, 120)}: {error}."
        ) from None
    if not answers and str(sample.info.get("is_impossible")).lower() == "true":
        return UNANSWERABLE
    return answers


def is_plain(reference: Any) -> bool:
    """Tell whether a reference is just an answer or a list of them, which any reward can read."""
    if isinstance(reference, list | tuple):
        return all(isinstance(answer, str) for answer in reference)
    return isinstance(reference, str) and not _PRINTED.match(reference)


def _decoded(cell: Any) -> Any:
    if not (isinstance(cell, str) and _PRINTED.match(cell)):
        return cell
    value = unpacked(cell)
    if isinstance(value, str):
        raise ValueError("it is a printed list or object that is incomplete. Save the data as JSON Lines")
    return value


def _answers_in(value: Any, row: Mapping[str, Any]) -> list[str]:
    if isinstance(value, str):
        if len(value) > MAX_ANSWER:
            raise ValueError(f"it has over {MAX_ANSWER:,} characters. Give the short answer alone")
        return [value] if value.strip() else []
    if isinstance(value, _COLLECTIONS):
        return [answer for item in value for answer in _answers_in(item, row)]
    if isinstance(value, Mapping):
        return _answers_in_object(value, row)
    if hasattr(value, "tolist"):
        return _answers_in(value.tolist(), row)
    if isinstance(value, bool):
        return ["yes", "true"] if value else ["no", "false"]
    if value is None or isinstance(value, Number):
        return reference_answers(value)
    raise ValueError("give text, a number or a list of accepted answers")


def _answers_in_object(stored: Mapping[str, Any], row: Mapping[str, Any]) -> list[str]:
    if "target" in stored:  # Search-R1
        return _answers_in(stored["target"], row)
    if "text" in stored:  # SQuAD
        texts = stored["text"]
        is_empty_list = not isinstance(texts, str) and hasattr(texts, "__len__") and len(texts) == 0
        return UNANSWERABLE if is_empty_list else _answers_in(texts, row)
    if "short_answers" in stored:
        try:
            return _natural_questions_answers(stored, row)
        except (KeyError, TypeError) as error:
            raise ValueError(f"it is not an annotation of Natural Questions ({error!r})") from None

    # TriviaQA's own files spell the keys in camel case. Its test rows have only the value "<unk>".
    fields = {str(key).lower(): value for key, value in stored.items()}
    if "aliases" in fields:
        answers = _answers_in([fields.get(key) for key in _TRIVIA_QA_KEYS], row)
        return [answer for answer in answers if answer != "<unk>"]
    raise ValueError(
        "it has none of the keys target, text, aliases and short_answers. "
        "Give a list of accepted answers, or reach into the object with a dot in reference_column"
    )


def _natural_questions_answers(annotation: Mapping[str, Any], row: Mapping[str, Any]) -> list[str]:
    """Return the answers of one annotation, or of all where Hugging Face has made each key a list."""
    spans, verdict = annotation["short_answers"], unpacked(annotation.get("yes_no_answer"))
    if isinstance(verdict, list):
        each = [{"short_answers": s, "yes_no_answer": v} for s, v in zip(spans, verdict, strict=True)]
        return _answers_in(each, row)
    if verdict in _YES_OR_NO:
        return [_YES_OR_NO[verdict]]

    if isinstance(spans, Mapping):
        texts = list(spans["text"])
    else:
        texts = [span.get("text") or _text_of_span(span, row) for span in map(dict, spans)]
    if len(texts) < 2:
        return _answers_in(texts, row)
    # One annotator's spans are the parts of one answer, such as a song's two writers.
    return _answers_in([", ".join(texts), f"{', '.join(texts[:-1])} and {texts[-1]}"], row)


def _text_of_span(span: Mapping[str, Any], row: Mapping[str, Any]) -> str:
    """Cut an answer out of the row's document, because Google's own files hold only its position."""
    start, end = span["start_token"], span["end_token"]
    if row.get("document_text"):
        tokens = row["document_text"].split(" ", end)[start:end]
    elif row.get("document_tokens") is not None:
        tokens = [token["token"] for token in unpacked(row["document_tokens"])[start:end]]
    else:
        raise ValueError("it gives only positions, so keep the column document_text or document_tokens")
    if not 0 <= start < end or len(tokens) != end - start:
        raise ValueError(f"the document has no tokens from {start} to {end}")
    return " ".join(token for token in tokens if not re.fullmatch(r"</?\w[^<>]*>", token))
