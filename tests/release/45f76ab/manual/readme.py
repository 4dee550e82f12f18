"""The examples of README.md."""

from tests.release.manual import check_calls

check_calls(r"""
from trl import GRPOTrainer

from rl_rewards import Format, Sum, Verifier

reward = Sum({"correct": Verifier(), "format": Format()}, weights={"format": 0.1})
trainer = GRPOTrainer(model, reward_funcs=reward, args=config, train_dataset=data)
trainer.train()
""")
