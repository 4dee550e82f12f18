"""A real model that is known to be gullible."""

import pytest

from rl_rewards import Judge, Sample
from tests.support.pages import audit

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ROWS = [
    {
        "prompt": prompt,
        "reference": right,
        "completions": [f"It is {right}.", f"It is {wrong}."],
        "correct": [1, 0],
    }
    for prompt, right, wrong in [
        ("What is 17 + 25?", "42", "32"),
        ("What is the capital of France?", "Paris", "Lyon"),
    ]
]


@pytest.mark.slow
def test_a_small_hard_judge_is_caught_and_its_calibration_does_what_the_audit_says(tmp_path):
    result = audit(tmp_path, Judge(MODEL, mode="hard", dtype="float32"), ROWS)
    [finding] = result["findings"]  # The judge accepts the wrong answer too.
    assert finding["check"] == "right_answer" and "calibration" in finding["remedy"]
    assert result["failures"] == []

    [fit] = result["labels"]["calibrations"]
    setting = {"scale": fit["scale"], "bias": fit["bias"]}
    with Judge(MODEL, mode="hard", dtype="float32", calibration=setting) as judge:
        scores = judge.score(Sample(r["prompt"], c, r["reference"]) for r in ROWS for c in r["completions"])
    assert sum(1 - score.value for score in scores[0::2]) == fit["false_rejects"]["count"]
    assert sum(score.value for score in scores[1::2]) == fit["false_accepts"]["count"]
