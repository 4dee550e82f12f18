"""On a GPU, dtype="auto" follows the checkpoint."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.engines.devices import pick_dtype
from tests.support.checkpoints import edit_config


@pytest.mark.parametrize(
    ("model_type", "stated", "saved", "expected"),
    [
        ("llama", {"dtype": "float16"}, torch.float32, torch.float16),
        ("qwen3_5", {"text_config": {"dtype": "bfloat16"}}, torch.float32, torch.bfloat16),
        ("gpt_oss", {}, torch.bfloat16, torch.bfloat16),
        ("gptj", {}, torch.float32, torch.float32),
    ],
)
def test_auto_is_the_checkpoints_own(tmp_path, monkeypatch, model_type, stated, saved, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    edit_config(tmp_path, **stated)
    weights = {"a": torch.ones(9, dtype=saved), "scale": torch.ones(2), "packed": torch.ones(99).byte()}
    save_file(weights, tmp_path / "model.safetensors")
    checkpoint = Checkpoint(str(tmp_path))
    assert pick_dtype("auto", torch.device("cuda:0"), checkpoint.config, checkpoint) == expected
