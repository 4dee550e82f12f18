"""The examples of docs/rewards.md."""

from rl_rewards import Format, Sample, Sum, Verifier

reward = Sum({"correct": Verifier(), "format": Format()}, weights={"format": 0.1})
(score,) = reward.score([Sample("What is 6 * 7?", "<think>Six sevens.</think> It is 42.", reference="42")])

assert (score.value, score.status) == (1.1, "ok")
assert score.parts["correct"].value == 1.0

from rl_rewards import Gate, Route

reward = Route("task", {"math": Gate(Format(), Verifier(), otherwise=-1)}, default=Format())
replies = ["<think>Six sevens.</think> 42", "<think>Hm.</think> 41", "42"]
samples = [Sample("What is 6 * 7?", reply, "42", info={"task": "math"}) for reply in replies]
assert [score.value for score in reward.score(samples)] == [1, 0, -1]
