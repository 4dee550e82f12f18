"""A reward model that OpenRLHF's own class built and saved, on the tokens of its own data set."""

from types import SimpleNamespace

import pytest
import torch

from rl_rewards import RewardModel
from tests.support import checkpoints
from tests.support.scoring import PAIRS, values


@pytest.mark.parametrize(
    "template", [checkpoints.BOS_AND_TURNS, checkpoints.LLAMA_3_TURNS], ids=["chatml", "llama"]
)
def test_it_is_read_at_the_closing_eos_though_that_is_its_pad(openrlhf, tmp_path, template):
    from datasets import Dataset
    from openrlhf.datasets import RewardDataset
    from openrlhf.models import get_llm_for_sequence_regression

    tokens = checkpoints.llama_3_tokenizer(pad="<|im_end|>")
    tokens.chat_template = template
    base = checkpoints.language_model(tmp_path / "base", pad_token_id=tokens.pad_token_id)
    model = get_llm_for_sequence_regression(base, "reward", attn_implementation="eager").float().eval()
    model.score.weight.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    model.config.value_head_prefix = "score"  # as train_rm does
    model.save_pretrained(tmp_path / "trained")
    tokens.save_pretrained(tmp_path / "trained")

    row = {"chosen": checkpoints.chat(*PAIRS[0]), "rejected": checkpoints.chat(*PAIRS[1])}
    keys = SimpleNamespace(
        prompt_key=None, chosen_key="chosen", rejected_key="rejected", apply_chat_template=True
    )
    strategy = SimpleNamespace(args=SimpleNamespace(data=keys))
    data = RewardDataset(Dataset.from_list([row]), tokens, 512, strategy, num_processors=None)
    chosen, chosen_mask, rejected, rejected_mask, _ = data[0]
    expected = [model(chosen, chosen_mask).item(), model(rejected, rejected_mask).item()]
    assert values(RewardModel(tmp_path / "trained"), PAIRS[:2]) == pytest.approx(expected, abs=1e-4)
