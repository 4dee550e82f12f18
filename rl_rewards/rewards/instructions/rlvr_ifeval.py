"""The 25 constraints of RLVR-IFeval's `func_name` rows. They resemble IFEval's, but most differ in detail."""

import re
from collections.abc import Callable
from typing import Literal

from rl_rewards.errors import excerpt
from rl_rewards.rewards.instructions import ifeval
from rl_rewards.rewards.instructions.checks import (
    Count,
    Letter,
    Phrase,
    Phrases,
    Position,
    Violation,
    check_count,
    check_json,
    check_language,
    check_paragraph_count,
)
from rl_rewards.rewards.instructions.text import has_word, whole_word_matches

Quantifier = Literal["at least", "at most", "around"]

# A stop and the space before the next sentence. The stops of "e.g." and "Dr." do not count.
_SENTENCE_GAP = re.compile(r"[.?!](?<!\w\.\w.)(?<![A-Z][a-z]\.)\s+(?=\S)")


def keywords(text: str, keyword_list: Phrases) -> Violation:
    return ifeval.existence(text, keyword_list)


def keyword_frequency(text: str, word: Phrase, N: Count) -> Violation:
    return check_count(repr(word), whole_word_matches(text.lower(), word.lower()), "exactly", N)


def forbidden(text: str, forbidden_words: Phrases) -> Violation:
    used = [word for word in forbidden_words if word.lower() in text.lower()]
    return f"uses {excerpt(used)}" if used else None


def letter_frequency(text: str, letter: Letter, N: Count) -> Violation:
    return check_count(repr(letter), text.count(letter), "exactly", N)


def paragraph_count(text: str, N: Count) -> Violation:
    return check_paragraph_count([paragraph.strip() for paragraph in text.split("* * *")], N)


def word_count(text: str, N: Count, quantifier: Quantifier) -> Violation:
    return _check_quantity("words", len(text.split()), quantifier, N, margin=max(round(N * 0.1), 1))


def sentence_count(text: str, N: Count, quantifier: Quantifier) -> Violation:
    return _check_quantity("sentences", len(_SENTENCE_GAP.findall(text)) + 1, quantifier, N, margin=1)


def _check_quantity(what: str, found: int, quantifier: Quantifier, wanted: int, margin: int) -> Violation:
    """Check a count. The quantifier "around" allows it to be off by the margin."""
    if quantifier != "around":
        return check_count(what, found, quantifier, wanted)
    if found < wanted:
        return check_count(what, found, "at least", wanted - margin)
    return check_count(what, found, "at most", wanted + margin)


def capital_words(text: str, N: Count, quantifier: Quantifier) -> Violation:
    found = re.finditer(r"\b[A-Z]+\b", text)
    return check_count("words in capitals", found, "exactly" if quantifier == "around" else quantifier, N)


def paragraph_opening(text: str, N: Count, first_word: Phrase, i: Position) -> Violation:
    paragraphs = text.split("\n\n")
    violation = check_count("paragraphs", len(paragraphs), "exactly", N)
    if violation:
        return violation
    if i > len(paragraphs) or not paragraphs[i - 1].lstrip().startswith(first_word):
        return f"paragraph {i} does not start with {first_word!r}"
    return None


def postscript(text: str, postscript_marker: Phrase) -> Violation:
    after_marker = text.partition(postscript_marker)[2]
    return None if after_marker.strip() else f"no text after a {postscript_marker!r}"


def placeholders(text: str, N: Count) -> Violation:
    return ifeval.number_placeholders(text, N)


def bullets(text: str, N: Count) -> Violation:
    return check_count("bullets", re.finditer(r"\n[^\S\n]*[*-]", "\n" + text), "exactly", N)


def title(text: str) -> Violation:
    return None if any(">>" in rest for rest in re.findall(r"<<(.*)", text)) else "no <<title>>"


def choice(text: str, options: Phrases) -> Violation:
    return None if any(has_word(text, option) for option in options) else f"none of {excerpt(options)}"


def highlights(text: str, N: Count) -> Violation:
    return check_count("highlights", re.finditer(r"\*[^*\n]*\*", text), "at least", N)


def sections(text: str, N: Count, section_splitter: Phrase) -> Violation:
    found = text.count(section_splitter)
    if not text.startswith(section_splitter):
        found += 1  # The text before the first splitter is a section too.
    return check_count("sections", found, "exactly", N)


def repeat_prompt(text: str, original_prompt: Phrase) -> Violation:
    return None if text.startswith(original_prompt) else "does not open with the request"


def two_responses(text: str) -> Violation:
    responses = [response.strip() for response in text.split("******")]
    violation = check_count("responses", len(responses), "exactly", 2)
    if violation:
        return violation
    return "the responses do not differ" if responses[0] == responses[1] else None


def uppercase(text: str) -> Violation:
    return None if text == text.upper() else "not all in capitals"


def lowercase(text: str) -> Violation:
    return None if text == text.lower() else "not all in lower case"


def ending(text: str, end_phrase: Phrase) -> Violation:
    if text.endswith(end_phrase):
        return None
    return f"ends with {text[-len(end_phrase) :]!r}, wanted {end_phrase!r}"


CONSTRAINTS: dict[str, Callable[..., Violation]] = {
    "validate_choice": choice,
    "validate_end": ending,
    "validate_forbidden_words": forbidden,
    "validate_frequency_capital_words": capital_words,
    "validate_highlighted_sections": highlights,
    "validate_json_format": check_json,
    "validate_lowercase": lowercase,
    "validate_no_commas": ifeval.no_comma,
    "validate_paragraphs": paragraph_opening,
    "validate_placeholders": placeholders,
    "validate_quotation": ifeval.quotation,
    "validate_repeat_prompt": repeat_prompt,
    "validate_response_language": check_language,
    "validate_sections": sections,
    "validate_title": title,
    "validate_two_responses": two_responses,
    "validate_uppercase": uppercase,
    "validate_word_constraint": word_count,
    "verify_bullet_points": bullets,
    "verify_keyword_frequency": keyword_frequency,
    "verify_keywords": keywords,
    "verify_letter_frequency": letter_frequency,
    "verify_paragraph_count": paragraph_count,
    "verify_postscript": postscript,
    "verify_sentence_constraint": sentence_count,
}
