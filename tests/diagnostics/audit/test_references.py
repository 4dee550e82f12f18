"""References that only stand in for an answer."""

import pytest

from rl_rewards import Verifier
from tests.support.pages import audit

SOUND = [{"prompt": f"What is {n} + 500?", "reference": str(n + 500)} for n in range(5)]


@pytest.mark.parametrize("word", ["proof", "notfound", "Not found.", r"\text{Proof}", "N/A", "证明见解析"])
def test_a_paid_placeholder_is_named(tmp_path, word):
    result = audit(tmp_path, Verifier(), [*SOUND, {"prompt": "Show that it holds.", "reference": word}])
    (finding,) = result["findings"]
    (row,) = result["references"]["placeholders"]
    assert (finding["check"], row["reference"]) == ("placeholders", word)
    assert repr(word) in result["stdout"]
    assert row["place"].endswith("6")


@pytest.mark.parametrize("word", ["None", "Na", "Nan", "proof by induction", "undefined"])
def test_a_real_answer_is_no_placeholder(tmp_path, word):
    assert audit(tmp_path, Verifier(), [*SOUND, {"prompt": "Which?", "reference": word}])["passed"]
