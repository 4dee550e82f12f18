"""Scores a classifier from TRL's real RewardTrainer, which pads with the EOS that also closes a turn."""

import pytest
import torch
import transformers

from rl_rewards import RewardModel
from tests.support import checkpoints
from tests.support.scoring import PAIRS, values

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("lora", [False, True])
def test_it_is_read_where_it_was_trained(tmp_path, lora):
    import peft
    from datasets import Dataset
    from trl import RewardConfig, RewardTrainer

    checkpoints.random_model(transformers.AutoModelForCausalLM).save_pretrained(tmp_path / "base")
    checkpoints.llama_3_tokenizer(pad=None).save_pretrained(tmp_path / "base")
    row = {"chosen": checkpoints.chat(*PAIRS[0]), "rejected": checkpoints.chat(*PAIRS[1])}
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    trainer = RewardTrainer(
        str(tmp_path / "base"),
        args=RewardConfig(str(tmp_path / "run"), max_steps=4, learning_rate=1e-3, **options),
        train_dataset=Dataset.from_list([row] * 2),
        peft_config=peft.LoraConfig(task_type="SEQ_CLS", r=4) if lora else None,
    )
    trainer.train()
    trainer.save_model(str(tmp_path / "trained"))

    rows = [trainer.train_dataset[0][column] for column in ("chosen_ids", "rejected_ids")]
    assert rows[0][-1] == trainer.model.config.pad_token_id
    expected = [trainer.model.eval()(input_ids=torch.tensor([ids])).logits.item() for ids in rows]
    assert values(RewardModel(tmp_path / "trained"), PAIRS[:2]) == pytest.approx(expected, abs=1e-4)
