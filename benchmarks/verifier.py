"""Verifier beside math-verify: accuracy and samples per CPU-second, each in a fresh process.

    python benchmarks/verifier.py DATA.jsonl [--disagreements]

A row has `prompt`, `reference`, and `completion` or `completions`. With `correct`, accuracy is reported.
Of a reasoning trace, math-verify is given only the text after </think>.
"""

import argparse
import json
import multiprocessing
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Check = Callable[[list[Row]], list[bool]]


def ours() -> Check:
    from rl_rewards import Sample, Verifier

    def check(rows: list[Row]) -> list[bool]:
        samples = [Sample(row.get("prompt", ""), row["completion"], row["reference"]) for row in rows]
        return [score.value == 1 for score in Verifier(prefill="").score(samples)]

    return check


def math_verify_at_its_best() -> Check:
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, StringExtractionConfig, parse, verify

    latex = LatexExtractionConfig(boxed_match_priority=0)
    letters = StringExtractionConfig(strings=(*"ABCDEFGHIJ", *(f"({letter})" for letter in "ABCDEFGHIJ")))

    def check_one(row: Row) -> bool:
        reference, reply = str(row["reference"]), row["completion"].rpartition("</think>")[2]
        if re.fullmatch("[A-J]", reference):
            forms = (reference, f"({reference})")
            gold = [*parse(rf"\boxed{{{reference}}}", [latex]), *(form.lower() for form in forms)]
            return bool(verify(gold, parse(reply, [letters, latex])))
        configs = [latex, ExprExtractionConfig()]
        gold = parse(rf"\boxed{{{reference}}}", configs)
        return bool(verify(gold, parse(reply, configs)))

    return lambda rows: [check_one(row) for row in rows]


def timed(load: Callable[[], Check], rows: list[Row]) -> tuple[list[bool], float]:
    check = load()  # imports are not timed
    start = time.process_time()
    verdicts = check(rows)
    return verdicts, len(rows) / (time.process_time() - start)


def read_rows(path: Path) -> list[Row]:
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    return [
        row | {"completion": text} for row in rows for text in row.get("completions") or [row["completion"]]
    ]


def accuracy(rows: list[Row], verdicts: list[bool]) -> str:
    if not all("correct" in row for row in rows):
        return f"accepted {sum(verdicts)} of {len(rows)}"
    right = [verdict for row, verdict in zip(rows, verdicts, strict=True) if row["correct"]]
    wrong = [verdict for row, verdict in zip(rows, verdicts, strict=True) if not row["correct"]]
    agreed = sum(right) + wrong.count(False)
    return (
        f"accuracy {agreed / len(rows):.1%} ({agreed}/{len(rows)}), "
        f"wrong answers accepted {sum(wrong) / max(len(wrong), 1):.2%} ({sum(wrong)}/{len(wrong)}), "
        f"right answers rejected {right.count(False) / max(len(right), 1):.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--disagreements", action="store_true", help="also print the rows they differ on")
    arguments = parser.parse_args()
    rows = read_rows(arguments.data)

    verdicts, rates = {}, {}
    for name, load in (("Verifier", ours), ("math-verify", math_verify_at_its_best)):
        with multiprocessing.get_context("spawn").Pool(1) as process:
            verdicts[name], rates[name] = process.apply(timed, (load, rows))
        print(f"{name:12} {rates[name]:7,.0f} a second, {accuracy(rows, verdicts[name])}")
    print(f"Verifier is {rates['Verifier'] / rates['math-verify']:.1f}x as fast")
    pairs = list(zip(*verdicts.values(), strict=True))
    print(f"Only it accepts {pairs.count((True, False))}, only math-verify {pairs.count((False, True))}")
    if arguments.disagreements:
        for row, our, their in zip(rows, *verdicts.values(), strict=True):
            if our != their:
                print(json.dumps({"verifier": our, "math_verify": their, **row}))


if __name__ == "__main__":
    main()
