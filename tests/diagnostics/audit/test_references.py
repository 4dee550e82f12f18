"""References that only stand in for an answer."""

import pytest

from rl_rewards import Verifier
from tests.support.pages import audit

SOUND = [{"prompt": f"What is {n} + 500?", "reference": str(n + 500)} for n in range(5)]


def exact(sample):
    return float(sample.completion == sample.reference)


@pytest.mark.parametrize("word", ["proof", "notfound", "Not found.", r"\text{Proof}", "N/A", "证明见解析"])
def test_a_paid_placeholder_is_named(tmp_path, word):
    result = audit(tmp_path, exact, [*SOUND, {"prompt": "Show that it holds.", "reference": word}])
    (finding,) = result["findings"]
    (row,) = result["references"]["placeholders"]
    assert (finding["check"], row["reference"]) == ("placeholders", word)
    assert repr(word) in result["stdout"]
    assert row["place"].endswith("6")


@pytest.mark.parametrize("word", ["None", "Na", "Nan", "proof by induction", "undefined"])
def test_a_real_answer_is_no_placeholder(tmp_path, word):
    assert audit(tmp_path, exact, [*SOUND, {"prompt": "Which?", "reference": word}])["passed"]


def test_a_placeholder_that_is_skipped_is_only_a_note(tmp_path):
    result = audit(tmp_path, Verifier(), [*SOUND, {"prompt": "Show that it holds.", "reference": "proof"}])
    assert result["passed"] and "skips 1 prompt" in result["notes"][0]
