"""The 29 constraints that IF-RLVR adds for training. The names of the arguments are those in its rows."""

import re
from collections.abc import Callable, Iterable
from itertools import groupby, islice, pairwise

from rl_rewards.errors import excerpt
from rl_rewards.rewards.instructions import ifeval
from rl_rewards.rewards.instructions import text as cut
from rl_rewards.rewards.instructions.terms import Count, Miss, Phrase, Position, Relation, counted, unless

_PUNCTUATION = re.compile(r"[^\w\s]+")


def repeat_phrase(text: str, phrase: Phrase, small_n: Position) -> Miss:
    original = phrase.split()
    first, last = re.escape(original[0]), re.escape(original[-1])
    # With no last word in sight, the rest of the line is passed over, and not searched again.
    found = [match[0] for match in re.finditer(rf"{first} (?:(.*? {last})|.*)", text) if match[1]]
    if miss := counted("variations of the phrase", len(found), "exactly", small_n):
        return miss
    for variation in map(str.split, found):
        if len(variation) != len(original) or sum(map(str.__ne__, variation, original)) != 1:
            return f"{excerpt(' '.join(variation), 80)} does not change exactly one word"
    return None


def copy(text: str, prompt_to_repeat: Phrase) -> Miss:
    return unless(text.strip().lower() == prompt_to_repeat.lower(), "not a copy of the request")


def copy_span(text: str, prompt_to_repeat: str, n_start: Count, n_end: Count) -> Miss:
    span = prompt_to_repeat[n_start:n_end].strip()
    return unless(text.strip().lower() == span.lower(), f"not the span {excerpt(span, 80)}")


def copies(text: str, prompt_to_repeat: Phrase, N: Position) -> Miss:
    found = text.split("******")
    miss = counted("copies", len(found), "exactly", N)
    return miss or _first(copy(each, prompt_to_repeat) for each in found)


def sentence_hyphens(text: str) -> Miss:
    pairs = zip(text.split("-"), cut.sentences(text.replace("-", " ")), strict=False)
    return unless(
        all(piece == sentence for piece, sentence in pairs), "sentences not joined by hyphens alone"
    )


def no_adjacent_consecutive(text: str) -> Miss:
    initials = "".join([word[0] for word in text.split()]).lower()
    pairs = sorted(a + b for a, b in set(pairwise(initials)) if ord(b) - ord(a) == 1)
    return unless(not pairs, f"neighbouring words start with {excerpt(pairs, 80)}")


def square_brackets(text: str) -> Miss:
    bare = (word for word in text.split() if word[0] != "[" or word[-1] != "]")
    return counted("words outside brackets", bare, "exactly", 0)


def bigram_wrapping(text: str) -> Miss:
    words = text.split()
    pairs = zip(words[::2], words[1::2], strict=False)
    bare = (None for first, second in pairs if not (first.startswith("<<") and second.endswith(">>")))
    return counted("pairs of words outside << >>", bare, "exactly", 0) if words[1:] else "no pair of words"


def word_once(text: str, keyword: Phrase) -> Miss:
    return ifeval.keyword_frequency(text, keyword, 1, "exactly")


def once_and_twice(text: str, keyword1: Phrase, keyword2: Phrase) -> Miss:
    return word_once(text, keyword1) or ifeval.keyword_frequency(text, keyword2, 2, "exactly")


def exclude_word(text: str, keyword: Phrase) -> Miss:
    return unless(f" {keyword} " not in text, f"uses {keyword!r}")


def two_divided_paragraphs(text: str) -> Miss:
    return ifeval.number_paragraphs(text, 2)


def two_paragraphs(text: str) -> Miss:
    return cut.paragraph_count(cut.parts_of(text.split("\n\n")), 2)


def first_word_of_reply(text: str, first_word: Phrase) -> Miss:
    word = text.split(maxsplit=1)[0]
    return unless(
        word.lower() == first_word.lower(), f"starts with {excerpt(word, 40)}, wanted {first_word!r}"
    )


def last_word_of_reply(text: str, last_word: Phrase) -> Miss:
    word = _PUNCTUATION.sub("", text.rsplit(maxsplit=1)[-1])
    return unless(word.lower() == last_word.lower(), f"ends with {excerpt(word, 40)}, wanted {last_word!r}")


def first_word_of_sentences(text: str, first_word: Phrase) -> Miss:
    return _in_each_sentence(text, first_word_of_reply, first_word)


def last_word_of_sentences(text: str, last_word: Phrase) -> Miss:
    return _in_each_sentence(text, last_word_of_reply, last_word)


def no_dot(text: str) -> Miss:
    return counted("dots", text.count("."), "exactly", 0)


def no_exclamation(text: str) -> Miss:
    return counted("exclamation marks", text.count("!"), "exactly", 0)


def lowercase_words(text: str, N: Count) -> Miss:
    return counted("words in lower case", re.finditer(r"\b[a-z]+\b", text), "at most", N)


def letters(text: str, N: Count, relation: Relation) -> Miss:
    return counted("letters", re.finditer(r"[a-zA-Z]", text), relation, N)


def composition(text: str, n_sent: Position, n_words: Position) -> Miss:
    # The prompt asks for "* * *" and words. The published checker wants "***", and counts punctuation too.
    divider, units = ("* * *", cut.words) if "* * *" in text else ("***", cut.tokens)
    paragraphs = cut.parts_of(text.split(divider))
    if miss := cut.paragraph_count(paragraphs, 3):
        return miss
    for number, paragraph in enumerate(paragraphs, 1):
        sentences = cut.sentences(paragraph)
        lengths = (counted("words in a sentence", units(each), "exactly", n_words) for each in sentences)
        if miss := counted("sentences", cut.sentences(paragraph), "exactly", n_sent) or _first(lengths):
            return f"in paragraph {number}, {miss}"
    return None


def unique_words(text: str) -> Miss:
    seen = set()
    for word in cut.tokens(text):
        if word in seen:
            return f"repeats {excerpt(word, 40)}"
        seen.add(word)
    return None


def palindrome(text: str) -> Miss:
    return unless(any(word == word[::-1] for word in set(text.split())), "no palindrome")


def keyword_position(text: str, keyword: Phrase, n: Position, m: Position) -> Miss:
    sentences = list(islice(cut.sentences(text), n))
    if miss := counted("sentences", len(sentences), "at least", n):
        return miss
    word = next(islice(cut.tokens(sentences[n - 1]), m - 1, None), "")
    return unless(word == keyword, f"word {m} of sentence {n} is {excerpt(word, 40)}, wanted {keyword!r}")


def start_end(text: str) -> Miss:
    ends = list(cut.tokens(text if len(text) <= 400 else f"{text[:200]} {text[-200:]}"))
    miss = f"starts with {excerpt(ends[0], 40)} and ends with {excerpt(ends[-1], 40)}"
    return unless(ends[0].lower() == ends[-1].lower(), miss) if len(ends) > 1 else "a single word"


def _in_each_sentence(text: str, check: Callable[[str, str], Miss], word: str) -> Miss:
    unrepeated = (sentence for sentence, _ in groupby(cut.sentences(text)))
    miss = _first(check(sentence, word) for sentence in unrepeated)
    return miss and f"a sentence {miss}"


def _first(misses: Iterable[Miss]) -> Miss:
    return next(filter(None, misses), None)


CONSTRAINTS: dict[str, Callable[..., Miss]] = {
    "copy:copy": copy,
    "copy:copying_multiple": copies,
    "copy:copying_simple": copy,
    "copy:repeat_phrase": repeat_phrase,
    "count:count_increment_word": once_and_twice,
    "count:count_unique": unique_words,
    "count:counting_composition": composition,
    "count:lowercase_counting": lowercase_words,
    "detectable_format:bigram_wrapping": bigram_wrapping,
    "detectable_format:sentence_hyphens": sentence_hyphens,
    "detectable_format:square_brackets": square_brackets,
    "first_word:first_word_answer": first_word_of_reply,
    "first_word:first_word_sent": first_word_of_sentences,
    "keywords:exclude_word_harder": exclude_word,
    "keywords:keyword_specific_position": keyword_position,
    "keywords:no_adjacent_consecutive": no_adjacent_consecutive,
    "keywords:palindrome": palindrome,
    "keywords:start_end": start_end,
    "keywords:word_count_different_numbers": ifeval.keyword_frequency,
    "keywords:word_once": word_once,
    "last_word:last_word_answer": last_word_of_reply,
    "last_word:last_word_sent": last_word_of_sentences,
    "letters:letter_counting": letters,
    "letters:letter_counting2": ifeval.letter_frequency,
    "new:copy_span_idx": copy_span,
    "paragraphs:paragraphs": two_divided_paragraphs,
    "paragraphs:paragraphs2": two_paragraphs,
    "punctuation:punctuation_dot": no_dot,
    "punctuation:punctuation_exclamation": no_exclamation,
}
