"""A reply that earns nothing because it never finished is told so."""

import pytest

from rl_rewards import Format, Gate, Grounding, Json, Sample, ShortAnswer, Sum, Verifier
from tests.support.pages import audit


@pytest.mark.parametrize(
    ("reward", "reference"),
    [(Verifier(), "7"), (ShortAnswer(), "Lima"), (Json(), '{"a": 1}'), (Grounding(), [0, 0, 5, 5])],
)
@pytest.mark.parametrize(
    ("reply", "facts", "reason"),
    [
        ("<think>First add", {"truncated": True}, "the reply was cut off while thinking"),
        ("First add", {"truncated": True, "prefill": "<think>"}, "the reply was cut off while thinking"),
        ("<think>First add", {}, "the thinking never closed"),
        ("<think>Hm.</think> First add", {"truncated": True}, "the reply was cut off: "),
    ],
)
def test_the_reason_names_the_cause(reward, reference, reply, facts, reason):
    (score,) = reward.score([Sample("q", reply, reference, **facts)])
    assert score.value == 0 and score.reason.startswith(reason)


def test_a_finished_reply_keeps_its_reason():
    (score,) = Verifier(strict=True).score([Sample("q", "<think>Hm.</think> First add", "7")])
    assert score.reason == "no marked answer"


@pytest.mark.parametrize(
    ("reply", "columns", "prefill", "note"),
    [
        ("It is", {"truncated": True}, None, "100% of their replies were cut off"),
        ("<think>It is", {}, None, "100% of their replies were cut off, or never closed their thinking"),
        ("It is", {}, "<think>", "never closed their thinking"),
        ("It is 999.", {}, None, "'999' does not match"),
    ],
)
def test_the_audit_says_why_groups_are_flat(tmp_path, reply, columns, prefill, note):
    rows = [{"prompt": f"{n} + 5?", "completion": reply, "answer": n + 5, **columns} for n in range(12)]
    (flat,) = audit(tmp_path, Sum([Verifier(prefill=prefill)]), rows * 2)["notes"]
    assert note in flat


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        (Gate(Format(), Verifier(), otherwise=0), "condition not met: expected one </think>"),
        (Verifier(reference_column="topic"), "does not match 'algebra'"),
        (lambda sample: sample.reference in sample.text, "too easy, or too hard"),
    ],
)
def test_the_audit_blames_difficulty_only_if_the_scores_give_no_reason(tmp_path, reward, cause):
    rows = [
        {"prompt": f"{n} + 5?", "completion": f"It is {n + 5}.", "answer": str(n + 5), "topic": "algebra"}
        for n in range(12)
    ]
    (flat,) = [note for note in audit(tmp_path, reward, rows * 2)["notes"] if "are flat" in note]
    assert cause in flat
