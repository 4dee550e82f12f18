"""The examples of docs/failures.md."""

from rl_rewards import Sample, Tolerate, as_reward

flaky = as_reward(lambda sample: 1 / len(sample.final_text))  # raises on an empty reply
empty = [Sample("prompt", "")]

assert flaky.score(empty)[0].status == "failed"
assert Tolerate(flaky).score(empty)[0].status == "masked"
assert Tolerate(flaky, fallback=-1).score(empty)[0].value == -1
