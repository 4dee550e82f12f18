"""Checks a reply against verifiable instructions.

Beside the differences in the manual, these checks mend faults of the original checkers:

- A missing argument is an error, and a `letter` such as "#" is counted. Theirs choose both at random.
- JSON that is nested too deep to parse is not met. Theirs raise.
- `nth_paragraph_first_word` does not count blank paragraphs, and `bigram_wrapping` needs a pair of words.
- `counting_composition` also accepts what its prompt asks for: "* * *", and a count of words alone.
- `repeat_phrase` checks each repeat, and `validate_choice` needs a whole option.
- `verify_keyword_frequency` finds a keyword of two words.

These rules of IF-RLVR differ from their prompts, and are kept so that scores agree with published runs:

- `palindrome` accepts "I", and `sentence_hyphens` passes a single sentence.
- `exclude_word_harder` sees a word only between two spaces, and `copy_span_idx` leaves out the last index.
- `count_unique` and `keyword_specific_position` count punctuation as words.
"""

from rl_rewards.rewards.instructions.instructions import Instructions

__all__ = ["Instructions"]
