"""Two checkers of a reply's last number. The first has a common bug, so do not train with it."""

import re

from rl_rewards import Sample


def lenient_match(sample: Sample) -> bool:
    answer = last_number(sample)
    # This is the bug: a reply with no number has an empty answer, which is in every reference.
    return answer in sample.reference or sample.reference in answer


def exact_match(sample: Sample) -> bool:
    return last_number(sample) == sample.reference


def last_number(sample: Sample) -> str:
    numbers = re.findall(r"\d+", sample.final_text)
    return numbers[-1] if numbers else ""
