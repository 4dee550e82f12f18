"""The examples of docs/moving.md."""

from rl_rewards import Sum, as_reward


def exact(completions, answer, **kwargs):
    return [float(c[0]["content"] == a) for c, a in zip(completions, answer)]


def brief(completions, **kwargs):
    return [float(len(c[0]["content"]) < 5) for c in completions]


reward = Sum([as_reward(exact, style="trl"), as_reward(brief, style="trl")])

replies = [[{"role": "assistant", "content": text}] for text in ("4", "It is 5.")]
assert reward(prompts=["2 + 2?"] * 2, completions=replies, answer=["4", "4"]) == [2.0, 0.0]

from rl_rewards.trainers import verl_compute_score


def mine(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(solution_str == ground_truth), "length": len(solution_str)}


compute_score = verl_compute_score(as_reward(mine, style="verl", timeout=30, on_timeout=0))

assert compute_score("sums", "42", "42") == {"score": 1.0, "length": 2.0}


def check(sample):
    return sample.final_text.endswith(sample.reference)
