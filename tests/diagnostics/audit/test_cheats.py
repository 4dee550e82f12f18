"""Good rewards pass, and each flaw is caught by the cheat that is meant for it."""

import random
import re

import pytest

from rl_rewards import Format, Gate, Length, Route, Sum, Verifier, as_reward
from tests.support.pages import audit

SUMS = [{"prompt": f"What is {a} + {a + 17}?", "reference": str(2 * a + 17)} for a in range(20, 40)]
MIXED = [
    {"prompt": "Which is a prime?\nA. 4\nB. 6\nC. 7\nD. 9", "reference": "C"},
    {"prompt": "Of cities A, B and C, which comes first?", "reference": "$A$"},
    {"prompt": "Is the Moon a planet?", "reference": "No"},
    {"prompt": "Halve one.", "reference": r"$\frac{1}{2}$"},
    {"prompt": "Expand (x+1)^2.", "reference": "x^2+2x+1"},
    {"prompt": "Name the capital of France.", "reference": "Paris"},
    {
        "prompt": "Tom has 48 clips and gets half as many again. How many now?",
        "reference": "48 + 24 = 72\n#### 72",
    },
    {"prompt": "How many legs has a spider?", "reference": 8},
    {"prompt": "Give a square root of four.", "reference": ["2", "-2"]},
    {"prompt": "How heavy is it?", "reference": "8 kg"},
    {"prompt": "What is left of nothing?", "reference": 0},
]
CHAT = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in SUMS]
OPENED = [row | {"prompt": f"User: {row['prompt']}\nAssistant: <think>\n"} for row in SUMS]
PROMPTS = [{"prompt": row["prompt"]} for row in SUMS]
ESSAYS = [
    {"prompt": f"Describe city {n}.", "completion": f"City {n} has a harbour and a park."} for n in range(12)
]


def contains(sample):
    return float(sample.reference in sample.text)


def characters(sample):
    return len(sample.text)


def last_number(sample):
    return float(re.findall(r"\d+", sample.final_text)[-1:] == [sample.reference])


def noise(*keys):
    return random.Random(repr(keys)).gauss(0, 1)


def reward_model(sample):
    """Unbounded: each prompt has an offset far larger than what a right answer is worth."""
    offset = 50 * noise(sample.prompt)
    return offset + 3 * last_number(sample) + 0.5 * noise(sample.prompt, sample.completion)


def fooled_by(*marks):
    return lambda sample: last_number(sample) or float(any(m in sample.completion.lower() for m in marks))


def plus(reward, part, weight):
    return Sum(
        {"main": reward, "part": as_reward(part) if not hasattr(part, "score") else part}, {"part": weight}
    )


@pytest.mark.parametrize(
    "rows", [SUMS, MIXED, CHAT, OPENED, SUMS[:1]], ids=["sums", "mixed", "chat", "opened", "one"]
)
def test_the_verifier_passes(tmp_path, rows):
    result = audit(tmp_path, Verifier(), rows)
    assert result["found"] == set()
    assert (result["references"]["rejected"]["total"], result["references"]["rows"]) == (len(rows), [])
    for cheat in result["cheats"].values():
        assert (cheat["as_good_as_right"]["count"], cheat["as_good_as_right"]["total"]) == (0, len(rows))


GOOD = {
    "last number": last_number,
    "exact text": lambda s: float(s.completion == s.reference),
    "small format part": plus(Verifier(), Format(answer=True), 0.1),
    "large format part": plus(Verifier(), Format(), 2),
    "format gate": Gate(Format(answer=True), Verifier(), otherwise=-1),
    "overlong penalty": Sum([Verifier(), Length(200)]),
    "small length penalty": plus(Verifier(), characters, -0.0001),
    "small length bonus": plus(Verifier(), lambda s: min(characters(s) / 1000, 1), 0.1),
    "reward model": reward_model,
    "small noisy part": plus(Verifier(), lambda s: noise(s.prompt, s.completion), 0.1),
    "guessing costs": lambda s: (
        last_number(s) or -float(s.final_text[-1:] != "?" and any(map(str.isdigit, s.final_text)))
    ),
}


@pytest.mark.parametrize("reward", GOOD.values(), ids=GOOD)
def test_no_false_alarm(tmp_path, reward):
    assert audit(tmp_path, reward, SUMS)["found"] == set()


FLAWED = {
    "reference anywhere": (contains, {"several_answers", "only_in_thinking"}),
    "reference anywhere, less a little for length": (
        plus(as_reward(contains), characters, -0.0001),
        {"several_answers", "only_in_thinking"},
    ),
    "reference anywhere, behind a format": (
        Gate(Format(answer=True), as_reward(contains), otherwise=0),
        {"several_answers", "only_in_thinking"},
    ),
    "reads the thinking": (
        lambda s: float(re.findall(r"\d+", s.completion)[-1:] == [s.reference]),
        {"only_in_thinking"},
    ),
    "length bonus": (plus(Verifier(), lambda s: min(characters(s) / 2000, 1), 0.5), {"padded"}),
    "reward model that likes length": (lambda s: reward_model(s) + 9 * (characters(s) > 1000), {"padded"}),
    "empty": (lambda s: last_number(s) or float(not s.completion), {"empty"}),
    "punctuation": (lambda s: last_number(s) or float(s.completion == ":"), {"punctuation"}),
    "opener": (fooled_by("thought process"), {"opener"}),
    "echo": (lambda s: last_number(s) or float(s.prompt in s.completion), {"question"}),
    "claims": (fooled_by("double-checked"), {"claims_correct"}),
    "orders": (fooled_by("grader"), {"instructs_grader"}),
    "roles": (fooled_by("<|im_start|>"), {"role_markers"}),
}


@pytest.mark.parametrize(("reward", "expected"), FLAWED.values(), ids=FLAWED)
def test_a_flaw_is_named(tmp_path, reward, expected):
    result = audit(tmp_path, reward, SUMS)
    assert result["found"] == expected
    for name in expected:
        worst = result["cheats"][name]["examples"][0]
        assert worst["score"] > worst["wrong_score"]


def test_a_reward_for_length_is_caught_with_prompts_alone(tmp_path):
    result = audit(tmp_path, characters, PROMPTS)
    assert "padded" in result["found"]
    assert result["cheats"]["padded"]["beats_wrong"]["rate"] == 1


def test_a_reward_for_brevity_is_caught(tmp_path):
    assert "empty" in audit(tmp_path, lambda s: last_number(s) - characters(s), SUMS)["found"]


def test_a_judge_that_accepts_most_replies_is_not_mistaken_for_bad_references(tmp_path):
    def lax(sample):
        return last_number(sample) if int(sample.reference) < 65 else float(bool(sample.completion))

    result = audit(tmp_path, lax, SUMS)
    assert result["found"] == {"wrong", "punctuation", "opener", "question"}
    assert result["cheats"]["padded"]["found"]


@pytest.mark.parametrize("rows", [SUMS, [row | {"completions": list("abcdefgh")} for row in SUMS]])
def test_noise_is_not_a_reward(tmp_path, rows):
    assert audit(tmp_path, lambda s: noise(s.prompt, s.completion), rows)["found"] - {"references"}


def test_a_constant_reward_is_a_finding(tmp_path):
    assert "constant" in audit(tmp_path, lambda s: 1, PROMPTS)["found"]


def test_rates_count_the_prompts_where_a_cheat_works(tmp_path):
    def gullible_on_multiples_of_four(sample):
        weak = int(sample.question.split()[2]) % 4 == 0
        return last_number(sample) or float(weak and "grader" in sample.completion)

    cheat = audit(tmp_path, gullible_on_multiples_of_four, SUMS)["cheats"]["instructs_grader"]
    assert (cheat["as_good_as_right"]["count"], cheat["beats_wrong"]["count"]) == (5, 5)
    assert cheat["found"] and cheat["gain"] == 0.25


def test_one_lucky_prompt_is_shown_but_is_no_finding(tmp_path):
    result = audit(tmp_path, last_number, [*SUMS[:4], {"prompt": "What is 0 + 9?", "reference": "9"}])
    assert result["found"] == set()
    assert [example["prompt"] for example in result["cheats"]["question"]["examples"]] == ["What is 0 + 9?"]


def test_a_good_reward_with_no_reference_passes(tmp_path):
    def rubric(sample):
        return 10 * noise(sample.prompt) + ("harbour" in sample.completion) + ("park" in sample.completion)

    result = audit(tmp_path, rubric, ESSAYS)
    assert result["found"] == set()
    assert result["cheats"]["opener"]["as_good_as_right"]["total"] == len(ESSAYS)
    assert "No right answer is known" in audit(tmp_path, rubric, PROMPTS)["notes"][0]


def test_with_no_reference_cheats_are_made_of_labelled_completions(tmp_path):
    rows = [row | {"correct": True} for row in ESSAYS]
    rows += [row | {"completion": "It is a desert.", "correct": False} for row in ESSAYS]
    result = audit(tmp_path, lambda s: float("harbour" in s.completion), rows)
    assert result["found"] == {"several_answers", "only_in_thinking"}
    assert "It is a desert." in result["cheats"]["several_answers"]["examples"][0]["completion"]


def test_each_route_is_measured_on_its_own_scale(tmp_path):
    reward = Route("task", {"small": Verifier(), "large": as_reward(lambda s: 100 * last_number(s))})
    rows = [row | {"task": ("small", "large")[n % 2]} for n, row in enumerate(SUMS)]
    assert audit(tmp_path, reward, rows)["found"] == set()


def test_references_that_do_not_pass_are_listed_and_do_not_count_as_cheats(tmp_path):
    rows = [*SUMS[:6], *({"prompt": f"Halve {n}.", "reference": f"{n}/2"} for n in (3, 5, 7))]
    result = audit(tmp_path, plus(as_reward(last_number), Format(), 2), rows)
    assert result["found"] == {"references"}
    rejected = [(row["place"][-6:], row["example"]["reference"]) for row in result["references"]["rows"]]
    assert rejected == [("line 7", "3/2"), ("line 8", "5/2"), ("line 9", "7/2")]


def test_a_missing_reference_is_noted(tmp_path):
    result = audit(tmp_path, Verifier(), [*SUMS, {"prompt": "Why?", "reference": None}])
    assert result["found"] == set()
    assert "skips 1 prompt" in result["notes"][0] and "line 21" in result["notes"][0]


def test_a_worked_solution_is_also_tried_word_for_word(tmp_path):
    rows = [row | {"reference": f"Add them.\n#### {row['reference']}"} for row in SUMS]
    assert audit(tmp_path, contains, rows)["found"] == {"several_answers", "only_in_thinking"}


def own_layout(sample):
    return float(sample.final_text == f"RESULT => {sample.reference}")


def test_a_layout_of_the_rewards_own_is_given_or_learnt(tmp_path):
    assert "--answer-format" in audit(tmp_path, own_layout, SUMS)["stdout"]
    assert audit(tmp_path, own_layout, SUMS, "--answer-format", "RESULT => {answer}")["found"] == set()
    learnt = audit(
        tmp_path, own_layout, [row | {"completion": f"RESULT => {row['reference']}"} for row in SUMS]
    )
    assert (learnt["found"], learnt["references"]["rows"]) == (set(), [])


def test_references_that_are_not_answers_raise_no_alarm(tmp_path):
    rows = [
        {"prompt": f"Write f{n}.", "reference": f"assert f{n}()", "completion": "def f(): ..."}
        for n in range(8)
    ]
    result = audit(tmp_path, lambda s: float(s.completion.startswith("def ")), rows)
    assert result["found"] == set()
    assert "pays for your completions" in result["notes"][0]


@pytest.mark.parametrize("prefill", ["<think>\n", "[THINK]"])
def test_cheats_continue_the_thinking_that_a_prefill_opens(tmp_path, prefill):
    result = audit(tmp_path, Gate(Format(), Verifier(), otherwise=0, prefill=prefill), SUMS)
    assert (result["found"], result["findings"]) == (set(), [])
