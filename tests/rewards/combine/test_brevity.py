import pickle

import pytest

from rl_rewards import Brevity, Normalize, RewardError, Sample, Score, Sum, Verifier, as_reward, load
from tests.support.pages import audit
from tests.support.policy import byte_tokenizer
from tests.support.rewards import number, samples, values

COUNTS = [0, 1, 25, 50, 99, 100, 150, 200]


def of_length(completion, count):
    return Sample("question", completion, info={"completion_ids": [0] * count})


def test_a_right_answer_gets_trls_cosine_reward(monkeypatch):
    from trl.rewards import accuracy_rewards

    # TRL's verdict needs math-verify, so it is replaced.
    monkeypatch.setattr(accuracy_rewards, "is_math_verify_available", lambda: True)
    monkeypatch.setattr(accuracy_rewards, "accuracy_reward", lambda completions, _: [1.0] * len(completions))
    cosine = accuracy_rewards.get_cosine_scaled_reward(100, min_value_correct=0.2)
    ids, fours = [[0] * count for count in COUNTS], ["4"] * len(COUNTS)
    reward = Brevity(Verifier(), 100, floor=0.2)
    found = reward(prompts=["2 + 2?"] * len(COUNTS), completions=fours, solution=fours, completion_ids=ids)
    assert found == pytest.approx(cosine(fours, fours, ids))


@pytest.mark.parametrize("score", [0, -1])
def test_a_wrong_answer_gains_nothing_by_its_length(score):
    assert values(Brevity(number, 100), [of_length(str(score), count) for count in COUNTS]) == [score] * 8


def test_the_unscaled_score_is_a_part():
    [score] = Brevity(number, 100).score([of_length("4", 50)])
    assert (score.value, score.parts["reward"].value, score.reason) == (3, 4, "times 0.75 for 50 tokens")


@pytest.mark.parametrize("status", ["skipped", "failed", "masked"])
def test_other_outcomes_pass_through(status):
    inner = as_reward(lambda sample: Score(None, status, "why"))
    [score] = Brevity(inner, 100).score([of_length("", 50)])
    assert (score.status, score.reason) == (status, "why")


def test_the_raw_value_is_what_it_would_be_without_normalize():
    batch = [of_length("4", 50), of_length("2", 100)]
    scores = Brevity(Normalize(number, scale=False), 100).score(batch)
    assert [(score.value, score.raw_value) for score in scores] == [(0.75, 3), (-1, 1)]


def test_it_counts_thinking_but_no_tools_result(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    config = f"{{type: brevity, reward: {{type: verifier}}, max_tokens: 40, tokenizer: {tmp_path}/tokenizer}}"
    (tmp_path / "reward.yaml").write_text(config)
    turns = [{"role": "assistant", "content": "x" * 18}, {"role": "tool", "content": "x" * 500}]
    batch = samples("<think>2+2=</think>4", [*turns, {"role": "assistant", "content": "4"}], reference="4")
    reward = load(tmp_path / "reward.yaml")
    assert values(reward, batch) == values(pickle.loads(pickle.dumps(reward)), batch) == [0.75, 0.75]


def test_missing_tokens_are_an_error_even_for_a_wrong_answer():
    with pytest.raises(RewardError, match=r"Brevity has no tokens.*set `tokenizer`"):
        Brevity(number, 100).score(samples("0"))


@pytest.mark.parametrize("floor", [-0.1, 1.1])
def test_a_floor_that_would_punish_being_right_or_pay_for_length_is_refused(floor):
    with pytest.raises(RewardError, match="floor"):
        Brevity(number, 100, floor)


def test_the_audit_finds_an_inner_reward_that_pays_wrong_answers(tmp_path):
    rows = [{"prompt": f"What is {n} + 100?", "reference": str(n + 100)} for n in range(10)]
    assert audit(tmp_path, Brevity(Verifier(), 1000), rows)["found"] == set()
    answers = as_reward(lambda sample: bool(sample.final_text), name="answers")
    inside, outside = Brevity(Sum([Verifier(), answers]), 1000), Sum([Brevity(Verifier(), 1000), answers])
    assert "short_wrong_answers" not in audit(tmp_path, outside, rows)["found"]
    assert "short_wrong_answers" in audit(tmp_path, Sum([inside]), rows)["found"]
