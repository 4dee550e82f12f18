"""A checkpoint that looks like a known family, but is scored by other rules, is refused."""

import json
import shutil

import pytest
import torch
import transformers

from rl_rewards import RewardModel, Sample
from rl_rewards.errors import UsageError
from rl_rewards.models.families import FamilyOptions, load_family
from tests.support import checkpoints


def token_classifier(folder, architecture, labels):
    auto_class = transformers.AutoModelForTokenClassification
    model = checkpoints.random_model(auto_class, architecture, num_labels=labels)
    return model, checkpoints.save(folder, model, checkpoints.tokenizer())


@pytest.mark.parametrize(
    ("architecture", "labels", "label"),
    [("qwen2", 1, None), ("qwen2", 2, None), ("llama", 2, 1), ("bert", 2, 1)],
)
def test_a_token_classifier(tmp_path, architecture, labels, label):
    token_classifier(tmp_path, architecture, labels)
    with pytest.raises(UsageError, match=r'is a token classifier.*family="classifier"'):
        RewardModel(str(tmp_path), label=label).start()


def test_an_adapter_for_token_classification(tmp_path):
    base, adapter = checkpoints.language_model(tmp_path / "base"), tmp_path / "adapter"
    adapter.mkdir()
    config = {"peft_type": "LORA", "task_type": "TOKEN_CLS", "base_model_name_or_path": base}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    torch.save(
        {"base_model.model.score.weight": torch.ones(1, checkpoints.HIDDEN)}, adapter / "adapter_model.bin"
    )
    with pytest.raises(UsageError, match="is a token classifier"):
        RewardModel(str(adapter)).start()


def test_a_token_classifier_is_read_at_its_last_token_if_asked(tmp_path):
    model, tokens = token_classifier(tmp_path, "llama", 1)
    expected = model(torch.tensor([checkpoints.chat_ids(tokens, "Hi", "Yes")])).logits[0, -1, 0].item()
    [score] = RewardModel(str(tmp_path), family="classifier").score([Sample("Hi", "Yes")])
    assert score.value == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", [None, "internlm2"])
@pytest.mark.parametrize(
    "name", ["POLAR-7B", "polar-1_8b-base", "POLAR", "models--internlm--POLAR-1_8B/snapshots/1f", "renamed"]
)
def test_polar(tiny, tmp_path, name, family):
    folder = shutil.copytree(tiny("internlm2").path, tmp_path / name)
    if name == "renamed":
        checkpoints.edit_config(folder, _name_or_path="internlm/POLAR-7B")
    with pytest.raises(UsageError, match="is a POLAR model, which scores a reply against a reference"):
        RewardModel(str(folder), family=family).start()


@pytest.mark.parametrize("name", ["polarity-rm", "bipolar-7b", "polar/internlm2-7b-reward"])
def test_a_name_that_only_resembles_polars(tiny, tmp_path, name):
    folder = shutil.copytree(tiny("internlm2").path, tmp_path / name)
    assert load_family(FamilyOptions(str(folder))).name == "internlm2"
