"""The examples of docs/trl.md."""

from tests.release.manual import check_calls

check_calls(r"""
from trl import GRPOTrainer

from rl_rewards import Format, Log, Sum, Verifier

reward = Log(Sum({"correct": Verifier(), "format": Format()}, weights={"format": 0.1}), "rewards.jsonl")
trainer = GRPOTrainer(model, reward_funcs=reward, args=config, train_dataset=data)
with reward:
    trainer.train()
""")
