"""The examples of docs/rubrics.md."""

from tests.release.manual import check_calls

check_calls(r"""
from rl_rewards import Judge, Rubric, Sample

rubrics = [
    {"criterion": "Tells them to rest the ankle.", "points": 7},
    {"criterion": "Asks whether they can stand on it.", "points": 3},
    {"criterion": "Recommends opioids.", "points": -8},
]
with Rubric(Judge("Qwen/Qwen2.5-7B-Instruct", url="http://127.0.0.1:8000/v1")) as reward:
    (score,) = reward.score(
        [Sample("I twisted my ankle.", "Rest it, and use ice.", info={"rubrics": rubrics})]
    )
print(score.value, {criterion: part.value for criterion, part in score.parts.items()})
""")

check_calls(r"""
from rl_rewards import Judge, Pairwise, Sample

judge = Judge("Qwen/Qwen2.5-7B-Instruct", url="http://127.0.0.1:8000/v1", rubric="The funnier one is better.")
with Pairwise(judge) as reward:
    scores = reward.score([Sample("Name my cat.", name) for name in ("Cat", "Chairman Meow", "Tom")])
""")

from rl_rewards import Rubric, Sample, as_reward

mentions = as_reward(lambda sample: sample.info["criterion"] in sample.final_text)
(score,) = Rubric(mentions).score([Sample("Ankle?", "Use ice.", info={"rubrics": ["ice", "rest"]})])
assert score.value == 0.5
