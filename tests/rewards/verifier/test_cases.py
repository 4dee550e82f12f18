"""Tables of right and wrong answers. All their labels are model-labelled."""

import json
from pathlib import Path

import pytest

from rl_rewards import Sample, Verifier
from rl_rewards.rewards.verifier.extract.spans import VETOES

HERE = Path(__file__).parent


def table(name):
    """Each reference with its question and its (answer, is it right) pairs."""
    entries, question = [], ""
    for line in (HERE / name).read_text(encoding="utf-8").split("\n"):
        sign, _, rest = line.replace("⏎", "\n").partition(" ")
        if sign == "??":
            question = rest
        elif sign == "==":
            entries.append((question, rest, []))
        elif sign in ("+", "-"):
            entries[-1][2].extend((answer, sign == "+") for answer in rest.split(" ;; "))
    return [pytest.param(*entry, id=entry[1]) for entry in entries]


def misjudged(question, reference, replies):
    scores = Verifier(prefill="").score([Sample(question, reply, reference) for reply, _ in replies])
    return [
        f"{'rejected' if right else 'accepted'} {reply!r}: {score.reason}"
        for (reply, right), score in zip(replies, scores, strict=True)
        if score.value != float(right)
    ]


@pytest.mark.parametrize(("question", "reference", "answers"), table("values.txt"))
def test_boxed_values(question, reference, answers):
    boxed = [(rf"So we get $\boxed{{{answer}}}$.", right) for answer, right in answers]
    assert not misjudged(question, reference, boxed)


@pytest.mark.parametrize(("question", "reference", "replies"), table("replies.txt") + table("kinds.txt"))
def test_whole_replies(question, reference, replies):
    assert not misjudged(question, reference, replies)


@pytest.mark.parametrize(("question", "reference", "_"), table("values.txt") + table("replies.txt"))
def test_a_reference_is_a_right_answer(question, reference, _):
    forms = ("{}", r"\boxed{{{}}}", "The answer is {}.", "<answer>{}</answer>", "Let me see.\nAnswer: {}")
    assert not misjudged(question, reference, [(form.format(reference), True) for form in forms])


@pytest.mark.parametrize("line", (HERE / "cases.jsonl").read_text(encoding="utf-8").splitlines())
def test_examples_of_each_kind(line):
    case = json.loads(line)
    assert not misjudged("", case["reference"], [(case["completion"], case["correct"])])


@pytest.mark.parametrize("veto", VETOES, ids=lambda veto: veto.name)
def test_a_veto_rejects_one_example_and_accepts_the_other(veto):
    rejected, accepted = Verifier().score([Sample("", reply, 7) for reply in (veto.rejected, veto.accepted)])
    assert (rejected.value, rejected.reason) == (0, f"the answer is {veto.name}")
    assert accepted.value == 1
