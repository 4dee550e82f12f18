"""The examples of docs/verl.md."""

from tests.release.manual import check_calls

check_calls(r"""
from rl_rewards import load
from rl_rewards.trainers import verl_compute_score

compute_score = verl_compute_score(load("/path/to/reward.yaml"))
""")

check_calls(r"""
from rl_rewards import RemoteReward
from rl_rewards.trainers import verl_compute_score

served = RemoteReward("http://127.0.0.1:5000", protocol="native")
compute_score = verl_compute_score(served, asynchronous=True)
""")
