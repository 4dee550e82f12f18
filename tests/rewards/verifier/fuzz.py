"""Fuzzes Verifier, outside the test suite: nothing may raise, and nothing may be slow.

    pip install atheris
    python tests/rewards/verifier/fuzz.py -max_total_time=300

An input is a reference, a NUL and an answer. The tables beside this file are the first corpus.
"""

import re
import sys
import tempfile
import time
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["rl_rewards"]):
    from rl_rewards import Sample, Verifier

VERIFIER = Verifier(tolerance=0.001)
QUESTIONS = ("", "Which?\n(A) 5\n(B) $x^2$\n(C) Paris")
MAX_SECONDS = 2  # instrumented code is many times slower


def check(data):
    reference, _, answer = data.decode(errors="replace").partition("\0")
    start = time.process_time()
    for reply in (answer, rf"\boxed{{{answer}}}"):
        VERIFIER._score(Sample(QUESTIONS[len(data) % 2], reply, reference))
    assert time.process_time() - start < MAX_SECONDS


def write_seeds(corpus, dictionary):
    text = "".join(table.read_text(encoding="utf-8") for table in Path(__file__).parent.glob("*.txt"))
    reference, seeds = "", []
    for line in text.split("\n"):
        sign, _, rest = line.replace("⏎", "\n").partition(" ")
        if sign == "==":
            reference = rest
        elif sign in ("+", "-"):
            seeds += [f"{reference}\0{answer}" for answer in rest.split(" ;; ")]
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_text(seed, encoding="utf-8")
    commands = set(re.findall(r"\\[a-z]+", text))
    dictionary.write_text("".join(f'"\\{command}"\n' for command in commands))


if __name__ == "__main__":
    corpus = Path(tempfile.mkdtemp(prefix="verifier-corpus-"))
    dictionary = corpus.with_suffix(".dict")
    write_seeds(corpus, dictionary)
    atheris.Setup([*sys.argv, f"-dict={dictionary}", str(corpus)], check)
    atheris.Fuzz()
