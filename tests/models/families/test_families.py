"""Each family's score equals a plain forward pass over a checkpoint in its real layout."""

import json
import math
import statistics
import sys
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file

from rl_rewards import RewardModel, Sample
from rl_rewards.errors import UsageError
from rl_rewards.models.families import FamilyOptions, load_family
from tests.support import checkpoints
from tests.support.commands import run
from tests.support.scoring import PAIRS, assert_right, values


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_each_family_is_detected_and_scores_as_its_authors_do(tiny, family):
    with RewardModel(**tiny(family).settings) as reward:
        assert reward._family.name == {"encoder": "classifier"}.get(family, family)
        assert_right(reward, tiny(family))


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        ("classifier", {"shard_size": "300KB"}),
        ("encoder", {"architecture": "bert"}),
        ("nemotron", {"tie_word_embeddings": True}),
        ("nemotron", {"architecture": "gemma2", "final_logit_softcapping": 0.5}),
        ("nemotron", {"architecture": "gptj"}),
        ("nemotron", {"architecture": "granite", "logits_scaling": 3.0}),
        ("internlm2", {"bias": True, "rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("internlm2", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
        ("trlx", {"filename": "pytorch_model.bin"}),
        ("openrlhf", {"prefix": "value_head"}),
        ("openrlhf", {"eos": "<|endoftext|>"}),
        ("value_head", {"side_file": "value_head.safetensors"}),
        ("value_head", {"side_file": "value_head.bin"}),
    ],
    ids=str,
)
def test_variants_of_the_layouts(tmp_path, family, variant):
    checkpoint = checkpoints.FAMILIES[family](tmp_path, **variant)
    assert_right(RewardModel(**checkpoint.settings), checkpoint)


def test_a_folder_stands_for_its_one_raw_file(tiny):
    checkpoint = tiny("trlx")
    assert_right(RewardModel(Path(checkpoint.path).parent, **checkpoint.options), checkpoint)


@pytest.mark.parametrize(
    "name", ["Llama-3.1-Nemotron-70B-Reward-HF", "models--nvidia--Llama-3.3-Nemotron-70B-Reward/snapshots/1f"]
)
def test_nemotron_is_known_by_name(tmp_path, name):
    checkpoint = checkpoints.nemotron(tmp_path / name)
    assert_right(RewardModel(checkpoint.path), checkpoint)


def test_the_principle_model_is_not_taken_for_one(tmp_path):
    with pytest.raises(UsageError, match="no reward head"):
        RewardModel(checkpoints.language_model(tmp_path / "Llama-3.3-Nemotron-70B-Reward-Principle")).start()


def test_the_base_and_tokenizer_of_gptj_rm_static_are_known(tmp_path, monkeypatch):
    checkpoint = checkpoints.trlx(tmp_path / "Dahoas/gptj-rm-static")
    (tmp_path / "EleutherAI").mkdir()
    Path(checkpoint.options["base"]).rename(tmp_path / "EleutherAI/gpt-j-6B")
    Path(checkpoint.options["tokenizer"]).rename(tmp_path / "gpt2")
    monkeypatch.chdir(tmp_path)  # where those names are folders
    assert_right(RewardModel("Dahoas/gptj-rm-static"), checkpoint)


def test_trlx_takes_a_separator_and_lays_out_messages_as_dialogue(tiny):
    checkpoint = tiny("trlx")
    prompt, completion = checkpoints.chat("Hi", "Hello")
    found = values(RewardModel(**checkpoint.settings, separator=" "), [("a", "b"), ([prompt], [completion])])
    expected = [checkpoint.expected("a ", "b"), checkpoint.expected("\n\nHuman: Hi\n\nAssistant: ", "Hello")]
    assert found == pytest.approx(expected, abs=1e-4)


def test_openrlhf_normalises_when_asked(tiny):
    checkpoint = tiny("openrlhf")
    expected = [(checkpoint.expected(*pair) - 0.5) / 2 for pair in PAIRS]
    assert values(RewardModel(checkpoint.path, normalize=True), PAIRS) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "reduce"),
    [("min", min), ("mean", statistics.mean), ("product", math.prod), ("last", lambda steps: steps[-1])],
)
def test_a_process_model_reports_and_reduces_its_steps(tiny, name, reduce):
    checkpoint = tiny("qwen_prm")
    steps = checkpoint.expected(*PAIRS[1], reduce=list)
    [score] = RewardModel(checkpoint.path, reduce=name).score([Sample(*PAIRS[1])])
    assert list(score.parts) == ["step_1", "step_2", "step_3"]
    assert [part.value for part in score.parts.values()] == pytest.approx(steps, abs=1e-4)
    assert score.value == pytest.approx(reduce(steps), abs=1e-4)


@pytest.mark.parametrize("labels", [["bad", "good"], ["bad", "fair", "good"]])
def test_one_of_several_labels_must_be_chosen(tmp_path, labels):
    checkpoint = checkpoints.classifier(tmp_path, num_labels=len(labels), id2label=dict(enumerate(labels)))
    for label in ("good", len(labels) - 1):
        assert_right(RewardModel(checkpoint.path, label=label), checkpoint)
    for label, message in [
        (None, "bad, .*good. Set label="),
        ("god", "Did you mean 'good'"),
        (3, "from 0 to"),
    ]:
        with pytest.raises(UsageError, match=message):
            RewardModel(checkpoint.path, label=label).start()


def test_a_config_that_is_silent_about_labels_goes_by_the_head(tmp_path):
    checkpoint = checkpoints.classifier(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({k: v for k, v in config.items() if "label" not in k}))
    assert_right(RewardModel(checkpoint.path), checkpoint)


@pytest.mark.parametrize("lora", [{}, {"use_rslora": True, "rank_pattern": {"q_proj": 2}}], ids=str)
def test_a_lora_adapter_is_merged_into_its_base(tmp_path, lora):
    import peft

    base = checkpoints.language_model(tmp_path / "base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=2, init_lora_weights=False, **lora)
    model = peft.get_peft_model(model, config).eval()
    model.save_pretrained(tmp_path / "adapter")
    tokens = checkpoints.tokenizer()

    def expected(*pair):
        return model(**tokens.pad({"input_ids": [checkpoints.chat_ids(tokens, *pair)]}, return_tensors="pt"))

    merged = checkpoints.Tiny("", lambda *pair: expected(*pair).logits.item())
    assert_right(RewardModel(tmp_path / "adapter"), merged)

    checkpoints.edit_config(tmp_path / "adapter", "adapter_config.json", use_dora=True)
    with pytest.raises(UsageError, match="merge_and_unload"):
        RewardModel(tmp_path / "adapter").start()


def test_a_value_head_beside_an_adapter(tmp_path):
    import peft

    checkpoint = checkpoints.value_head(tmp_path / "base", side_file="value_head.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.path)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    head = load_file(
        (tmp_path / "base/value_head.safetensors").rename(tmp_path / "adapter/value_head.safetensors")
    )
    ids = checkpoints.chat_ids(checkpoints.tokenizer(), *PAIRS[0])
    hidden = checkpoints.hidden_states(model.get_base_model(), ids)[-1]
    expected = (head["v_head.summary.weight"] @ hidden + head["v_head.summary.bias"]).item()
    assert values(RewardModel(tmp_path / "adapter"), PAIRS[:1]) == pytest.approx([expected], abs=1e-4)


@pytest.mark.slow
def test_the_token_side_needs_no_torch_and_no_weights(tmp_path):
    paths = [
        checkpoints.FAMILIES[name](tmp_path / name).path for name in ("classifier", "encoder", "internlm2")
    ]
    expected = [load_family(FamilyOptions(path)).encode(Sample("a", "b")).ids for path in paths]
    for path in paths:
        Path(path, "model.safetensors").unlink()
    script = f"""
import sys; sys.modules["torch"] = None
from rl_rewards import Sample
from rl_rewards.models.families import FamilyOptions, load_family
print([load_family(FamilyOptions(path)).encode(Sample("a", "b")).ids for path in {paths}])"""
    result = run(sys.executable, "-c", script)
    assert result.stdout.strip() == str(expected), result.stderr
