import hashlib
import random
import threading
import time

import pytest
import regex

from rl_rewards.rewards import pattern as module
from rl_rewards.rewards.pattern import Pattern

ESCAPES = r"\w \W \d \s \S \n \. \\ \A \Z \b \B \1 \x61 \u00e9 \p{Lu} \h \X \ud800"
OTHERS = r"[ab] [^a] []a] [^]] [a-] [\w-] [^\s\S] [[:alpha:]] [[a] [\]] (?i) (?#c) {e<=1} {x} {}"
ATOMS = [*"ab.^$é{}]k \n", *ESCAPES.split(), *OTHERS.split()]
GROUPS = ["(", "(?:", "(?P<n>", "(?i:", "(?m:", "(?-s:", "(?=", "(?!", "(?<!", "(?>"]
REPEATS = [""] * 12 + [*"*+?", "*?", "+?", "??", "*+", "{2}", "{,2}", "{1,}", "{01,02}", "{,}", "{1,2}+"]
CHARACTERS = "aaabbAkK\u212aéÉ٣1_ \xa0\n\n.\\{}]-\ud800😀"


def random_pattern(rng, depth=0):
    def piece():
        if depth < 2 and rng.random() < 0.25:
            return f"{rng.choice(GROUPS)}{random_pattern(rng, depth + 1)})"
        return rng.choice(ATOMS if rng.random() < 0.7 else "ab$")

    branches = range(rng.choice([1, 1, 1, 2]))
    return "|".join(
        "".join(piece() + rng.choice(REPEATS) for _ in range(rng.randint(1, 3))) for _ in branches
    )


def disagreements(seed, count):
    rng, linear = random.Random(seed), 0
    for _ in range(count):
        source = rng.choice(["", "", "", "(?i)", "(?m)"]) + random_pattern(rng)
        try:
            expected = regex.compile(source, regex.DOTALL)
        except regex.error:
            continue
        pattern = Pattern(source)
        linear += pattern.is_linear
        for text in ("".join(rng.choices(CHARACTERS, k=rng.randint(0, 5))) for _ in range(40)):
            if pattern.found_in(text) != bool(expected.search(text)):
                yield source, text
    assert linear > count / 4


def test_a_pattern_means_what_it_means_to_regex():
    assert list(disagreements(0, 400)) == []


@pytest.mark.parametrize(
    "source",
    [
        r"^<think>\n.*?\n</think>\n<answer>\n.*?\n</answer>$",
        r"(?i)^\s*<think>[\s\S]{20,500}</think>\s*answer: (?P<letter>[A-D])\s*$",
        r"(?m)^#### -?\d+(\.\d+)?$",
        r"\\boxed{.+}$|^Final:\s\w+\Z",
    ],
)
def test_usual_patterns_never_backtrack(source):
    assert Pattern(source).is_linear


def test_other_threads_do_not_use_up_a_searchs_time(monkeypatch):
    pattern, text = Pattern(r"(a|aa)+(?!.)"), "a" * 25 + "ba"
    started = time.thread_time()
    assert pattern.found_in(text)
    monkeypatch.setattr(module, "MAX_CPU_SECONDS", 6 * (time.thread_time() - started))
    done, data = threading.Event(), bytes(1 << 24)

    def burn():
        while not done.is_set():
            hashlib.sha256(data)

    threads = [threading.Thread(target=burn) for _ in range(12)]
    for thread in threads:
        thread.start()
    try:
        assert pattern.found_in(text)
    finally:
        done.set()
