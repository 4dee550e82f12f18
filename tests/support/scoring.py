"""Compares a reward model with a tiny checkpoint's own forward pass."""

import random

import pytest

from rl_rewards import Sample
from tests.support.checkpoints import CORPUS

WORDS = " ".join(CORPUS).split()
PAIRS = [
    ("What is 1+1?", "1+1=2"),
    ("What is 1+1?", "First add the numbers.\n\nThen check the result.\n\nThe answer is 3, ünï 数"),
    ("Tell me about the sea and the sky, step by step.", "No."),
    ("What is 1+1?", ""),
]


def groups(count=3, size=4, prompt_words=30, seed=0):
    """Return shuffled (prompt, completion) pairs. Prompts share an opening, as do some completions."""
    rng = random.Random(seed)

    def text(words):
        return " ".join(rng.choices(WORDS, k=words))

    opening, pairs = text(5), []
    for _ in range(count):
        prompt, start = f"{opening} {text(prompt_words)}", text(3)
        pairs += [(prompt, rng.choice(["", start]) + text(rng.randint(1, 25))) for _ in range(size)]
    rng.shuffle(pairs)
    return pairs


def values(reward, pairs):
    """Score the pairs, assert that none failed, and return the values."""
    scores = reward.score([Sample(*pair) for pair in pairs])
    assert [score.reason for score in scores if score.status != "ok"] == []
    return [score.value for score in scores]


def assert_scores_match(reward, checkpoint, pairs=PAIRS, within=1e-4):
    expected = [checkpoint.expected(*pair) for pair in pairs]
    assert values(reward, pairs) == pytest.approx(expected, abs=within)
