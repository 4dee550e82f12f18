import asyncio
import pickle
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction

import mpmath
import numpy
import pytest

from rl_rewards import Sample, Verifier
from rl_rewards.errors import UsageError
from rl_rewards.rewards.verifier import reference_answers
from tests.support.hostile import HOSTILE
from tests.support.pages import audit
from tests.support.rewards import wait_until


def score(completion, reference, prompt="", **settings):
    return Verifier(**settings).score([Sample(prompt, completion, reference)])[0]


@pytest.mark.parametrize(
    ("stored", "answers"),
    [
        ("She sold 48/2 = <<48/2=24>>24 more.\nSo 48 + 24 = 72.\n#### 72", ["72"]),
        (r"We have $2x = 1$, so $x = \boxed{\frac{1}{2}}$.", [r"\frac{1}{2}"]),
        (r"The roots are $\boxed{2}$ and $\boxed{3}$.", ["2, 3"]),
        (r"First $\boxed{2}$ falls out of the sum. Doubling it, we are left with $\boxed{4}$.", ["4"]),
        ("Half of 10 is 5. The answer is: 5", ["5"]),
        ("<think>maybe 3</think><answer>4</answer>", ["4"]),
        (" $x + 1$\r\n", ["$x + 1$"]),
        (72, ["72"]),
        (0, ["0"]),
        (72.0, ["72"]),
        (0.1 + 0.2, ["0.3"]),
        (1e-7, ["1e-07"]),
        (False, ["False"]),
        (Fraction(1, 3), ["1/3"]),
        (Decimal("1.50"), ["1.50"]),
        (numpy.int64(3), ["3"]),
        (numpy.array(["a", "b"]), ["a", "b"]),
        (["Paris", None, 7], ["Paris", "7"]),
        ("""['1/2', "\\\\frac12"]""", ["1/2", r"\frac12"]),
        ("[1, 2]", ["[1, 2]"]),
        ({"target": ["Paris", "Paris, France"]}, ["Paris", "Paris, France"]),
        ({"target": numpy.array(["Paris"], dtype=object)}, ["Paris"]),
        ({"target": 7, "style": "rule"}, ["7"]),
        ('{"target": ["Paris", "S\\u00e3o Paulo"]}', ["Paris", "São Paulo"]),
        ("{'target': array(['Paris', 'Lyon'], dtype=object)}", ["Paris", "Lyon"]),
    ],
)
def test_references_as_data_sets_store_them(stored, answers):
    assert reference_answers(stored) == answers
    for answer in answers:
        assert score(rf"\boxed{{{answer}}}", stored).value == 1
    assert score(r"\boxed{1234}", stored).value == 0


def test_a_reference_whose_backslashes_became_control_characters():
    assert score(r"\boxed{1.5}", "\frac{1}{2} \times 3").value == 1


def test_numeric_references_match_other_forms():
    assert score(r"\boxed{\frac13}", 1 / 3).value == 1
    assert score(r"\boxed{10^{4500}}", 10**4500).value == 1
    assert score(r"\boxed{\infty}", float("inf")).value == 1
    assert score("Yes.", True).value == 1
    assert score("Yes.", False).value == 0


@pytest.mark.parametrize(
    "missing", [None, float("nan"), numpy.nan, "", " \n", [], [None, ""], {"target": []}, "So\n#### \t"]
)
def test_a_missing_reference_is_skipped(missing):
    assert score(r"\boxed{}", missing).status == "skipped"


def test_a_mapping_is_no_reference():
    with pytest.raises(UsageError, match="a list of accepted answers"):
        score("7", {"answer": 7})


@pytest.mark.parametrize(
    ("completion", "reference", "reason"),
    [
        (r"\boxed{0.5}", "1/2", "'0.5' matches '1/2': the same value (box)"),
        ("It is 8 kg.", "8 g", "'8 kg' does not match '8 g': the units differ (closing statement)"),
        (r"\boxed{1, 2}", "2", "'1, 2' does not match '2': the number of values is 2, not 1 (box)"),
        (r"\boxed{9^{9^{9^9}}}", "2", "'9^{9^{9^9}}' does not match '2': the values differ (box)"),
        (r"\boxed{7", "7", "the answer is cut off, or too long"),
        ("It is not 7.", "7", "the answer is denied"),
        ("<think>7", "7", "the thinking never closed"),
    ],
)
def test_reasons(completion, reference, reason):
    assert score(completion, reference).reason == reason


@pytest.mark.parametrize(
    ("completion", "extractor"),
    [
        (r"\boxed{8} <answer>7.0</answer>", "answer tag"),
        ("<final_answer>7.0</final_answer>", "final answer tag"),
        ("<SOLUTION>7.0</SOLUTION>", "solution tag"),
        ("<|begin_of_box|>7.0<|end_of_box|>", "box tokens"),
        ("Answer: the sum is\n\\boxed{7.0}\nSo the answer is 7.", "box"),
        ("#### 7.0", "#### line"),
        ("Add.\nA: 7.0", "A: line"),
        ("The answer is 7.0.", "answer phrase"),
        ("Answer: there are 7.0.", "answer sentence"),
        ("7.0\nExplanation: 2 steps.", "first line"),
        ("It is **7.0** after 2 steps.", "bold"),
        ("It is 7.0.", "closing statement"),
        ("7", "word for word"),
    ],
)
def test_the_reason_names_the_extractor(completion, extractor):
    result = score(completion, 7)
    assert result.value == 1
    assert result.reason.endswith(f"({extractor})")


def after_arrow(sample):
    return sample.final_text.partition("=>")[2] or None


def test_extract_replaces_the_search_but_not_the_comparison():
    replies = (r"\boxed{8} => 1/2", r"\boxed{0.5} => 8", r"\boxed{0.5}", "<think>=> 0.5")
    verifier = pickle.loads(pickle.dumps(Verifier(extract=after_arrow, strict=True)))
    scores = verifier.score([Sample("", reply, 0.5) for reply in replies])
    assert [result.value for result in scores] == [1, 0, 0, 0]
    assert scores[0].reason == "'1/2' matches '0.5': the same value (extract)"
    assert score("=> 6", "B", prompt="Which?\n(A) 4\n(B) 6", extract=after_arrow).value == 1
    assert score("", 0, extract=lambda sample: 0).value == 1


def test_a_broken_extract_fails_only_its_own_sample():
    verifier = Verifier(extract=lambda sample: {"a": "7", "b": ["7"]}[sample.text])
    right, listed, broken = verifier.score([Sample("", text, 7) for text in "abc"])
    assert (right.value, listed.status, broken.status) == (1, "failed", "failed")
    assert "the answer's text or None" in listed.reason
    assert "KeyError" in broken.reason


@pytest.mark.parametrize(
    ("answer", "reference", "rounds_to_it"),
    [
        ("5/12", "0.42", True),
        ("-5/12", "-0.42", True),
        ("0.4167", "0.42", True),
        ("0.4", "0.42", False),
        ("5/12", "0.41", False),
        ("5/12", "0.420", False),
        ("5/12", "0.4", False),
        ("0.42", "5/12", False),
        ("400/11", "36", False),
        ("1/8", "0.13", True),
        (r"\sqrt2 - 1", r"41.4\%", True),
        (r"\frac{84}{13}\text{ days}", "6.46", True),
        (r"2^{79}", r"6.04 \times 10^{23}", True),
        (r"2^{79}", "6.05e23", False),
        (r"(1/3, \pi)", "(0.33, 3.14)", True),
        ("5/12 kg", "0.42 g", False),
        ("5/12 + i", "0.42", False),
    ],
)
def test_an_exact_answer_matches_a_rounded_reference(answer, reference, rounds_to_it):
    assert score(rf"\boxed{{{answer}}}", reference, rounded_references=True).value == rounds_to_it
    assert score(rf"\boxed{{{answer}}}", reference).value == 0


@pytest.mark.parametrize(
    "marked", [r"\boxed{7}", "<answer>7</answer>", "#### 7", "Answer: 7", "It is **7**.", "答案是7"]
)
def test_strict_takes_any_marker(marked):
    assert score(marked, 7, strict=True).value == 1


@pytest.mark.parametrize("unmarked", ["7", "3 + 4 = 7", "The sum is 7."])
def test_strict_takes_no_closing_statement(unmarked):
    assert score(unmarked, 7).value == 1
    assert score(unmarked, 7, strict=True).reason == "no marked answer"


@pytest.mark.parametrize(
    ("answer", "reference", "within"),
    [
        ("3.14", r"\pi", True),
        ("3.1", r"\pi", False),
        ("84/13", "6.46", True),
        ("1.001", "1", True),
        ("1.0011", "1", False),
        (r"6.02 \times 10^{23}", "6.022e23", True),
        (r"(0.3333, 33.33\%)", "(1/3, 1/3)", True),
        ("1.0001 kg", "1 g", False),
        ("0.0001", "0", False),
        ("10001", "10000", False),
    ],
)
def test_tolerance_is_relative_and_only_for_decimals(answer, reference, within):
    assert score(rf"\boxed{{{answer}}}", reference, tolerance=0.001).value == within
    assert score(rf"\boxed{{{answer}}}", reference).value == 0


@pytest.mark.parametrize("tolerance", [-0.1, 1, float("nan")])
def test_a_senseless_tolerance_is_refused(tolerance):
    with pytest.raises(UsageError, match="tolerance"):
        Verifier(tolerance=tolerance)


def test_thinking_that_the_prompt_opened_is_ignored():
    assert score(r"\boxed{7}", 7, prompt="3 + 4?\n<think>\n").value == 0
    assert score(r"\boxed{8}</think>\boxed{7}", 7, prompt="3 + 4?\n<think>\n").value == 1


def test_chat_messages_and_the_trainers_call():
    prompt = [{"role": "user", "content": "Which is even?\nA. 3\nB. 4"}]
    replies = [[{"role": "assistant", "content": text, "reasoning_content": "B"}] for text in ("4", "")]
    assert Verifier()(prompts=[prompt] * 2, completions=replies, answer=["B"] * 2) == [1, 0]


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_replies_are_simply_wrong(name):
    result = score(HOSTILE[name], ["1201", "x + 1", "B", "Paris", "yes"], prompt="Which?\n(A) 5\n(B) 1201")
    assert (result.status, result.value) == ("ok", 0)
    assert len(result.reason) < 500


def test_verdicts_depend_on_neither_thread_nor_global_precision():
    def verdicts(n):
        answers = (rf"\sqrt{{{4 * n}}}\sin x", rf"\sqrt{{{4 * n}}}\sin x + 10^{{-30}}")
        return [score(rf"\boxed{{{a}}}", rf"2\sqrt{{{n}}}\cos(x - \pi/2)").value for a in answers]

    with mpmath.workdps(3), ThreadPoolExecutor(8) as pool:
        assert list(pool.map(verdicts, range(2, 42))) == [[1, 0]] * 40


def test_a_cancelled_batch_stops_and_the_loop_stays_free():
    reached, release, seen = threading.Event(), threading.Event(), []

    class Blocking:
        def tolist(self):
            seen.append(threading.current_thread())
            reached.set()
            release.wait()
            return "7"

    async def cancel_midway():
        batch = asyncio.ensure_future(Verifier().evaluate([Sample("", "7", Blocking())] * 50))
        await asyncio.to_thread(reached.wait)
        batch.cancel()
        await asyncio.gather(batch, return_exceptions=True)

    asyncio.run(cancel_midway())
    release.set()
    seen[0].join(0.2)  # time in which a worker that carried on would show
    assert len(seen) == 1


def test_long_answers_are_not_kept():
    def run(batch):
        Verifier().score([Sample("", rf"\boxed{{{n}.{'5' * 3000}}}", f"{n}{'1' * 3000}") for n in batch])

    run(range(10))
    tracemalloc.start()
    run(range(10, 60))
    try:
        # Their text alone is 300 kB. The loop's thread lets go of it a moment after the call returns.
        wait_until(lambda: tracemalloc.get_traced_memory()[0] < 250_000, 5)
    finally:
        tracemalloc.stop()


def test_it_pickles_after_use():
    verifier = Verifier(strict=True)
    verifier.score([Sample("", "7", 7)])
    assert pickle.loads(pickle.dumps(verifier)).score([Sample("", "7", 7)])[0].value == 0


def test_it_needs_no_symbolic_engine():
    code = r"""
import sys
from rl_rewards import Sample, Verifier

pairs = [
    ("(x + 1)^2", "x^2 + 2x + 1"),
    (r"\frac{1}{\sqrt{2}}", r"\frac{\sqrt{2}}{2}"),
    ("y = 2x + 1", "2x - y + 1 = 0"),
    ("1 < x < 3", "(1, 3)"),
    (r"\sin^2 x + \cos^2 x", "1"),
    ("(x + 1)^2", "x^2 + 1"),
]
scores = Verifier().score([Sample("", rf"\boxed{{{answer}}}", reference) for answer, reference in pairs])
assert [score.value for score in scores] == [1, 1, 1, 1, 1, 0], scores
assert not {"sympy", "symengine"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("question", "choices", "reference", "right", "wrong"),
    [
        ("Which?\nA. Trout\nB. Otter", ["Trout", "Otter"], 1, "B", "A"),
        ("Which?\nA. Otter\nB. Trout", ["Trout", "Otter"], 1, "A", "B"),
        ("Which?", ["Trout", "Otter"], 0, "Trout", "0"),
        ("Which?", "['Trout' 'Otter']", "1", "B", "1"),
        ("Which?", ["1", "2", "3"], 2, "3", "2"),
        ("Which?", ["1", "2", "3"], "2", "2", "3"),
        ("Which?", [1, 2, 3], 2, "2", "3"),
    ],
)
def test_a_whole_number_beside_choices_is_an_index_unless_it_is_stored_as_they_are(
    question, choices, reference, right, wrong
):
    replies = [rf"\boxed{{{right}}}", rf"\boxed{{{wrong}}}"]
    samples = [Sample(question, reply, reference, info={"choices": choices}) for reply in replies]
    assert [score.value for score in Verifier().score(samples)] == [1, 0]


@pytest.mark.parametrize(
    ("choices", "reference", "message"),
    [("['1' '2' '3']", "2", "an index or a value"), (["a", "b"], 2, "counts from 0")],
)
def test_an_index_that_is_in_doubt_is_refused(choices, reference, message):
    with pytest.raises(UsageError, match=message):
        Verifier().score([Sample("Which?", "B", reference, info={"choices": choices})])


def test_the_audit_knows_the_letter_that_an_index_means(tmp_path):
    rows = [
        {
            "prompt": f"Q{n}?\nA. Trout\nB. Otter\nC. Wren\nD. Newt",
            "answer": n % 4,
            "choices": ["Trout", "Otter", "Wren", "Newt"],
        }
        for n in range(40)
    ]
    assert audit(tmp_path, Verifier(), rows)["found"] == set()


@pytest.mark.parametrize(
    ("reference", "status"), [("proof", "skipped"), ("notfound", "skipped"), ("Proof", "ok")]
)
def test_a_placeholder_is_a_missing_reference(reference, status):
    assert Verifier().score([Sample("Show it.", rf"\boxed{{{reference}}}", reference)])[0].status == status
