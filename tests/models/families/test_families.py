"""Each family's score equals a plain forward pass over a checkpoint in its real layout."""

import json
import math
import statistics
import sys
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from huggingface_hub import constants
from safetensors.torch import load_file

from rl_rewards import RewardModel, Sample
from rl_rewards.errors import UsageError
from rl_rewards.models.families import FamilyOptions, load_family
from tests.support import checkpoints, families
from tests.support.commands import COMMAND, run
from tests.support.docs import ROOT
from tests.support.scoring import PAIRS, assert_scores_match, values


@pytest.mark.parametrize("family", families.BUILDERS)
def test_each_family_is_detected_and_scores_as_its_authors_do(tiny, family):
    with RewardModel(**tiny(family).settings) as reward:
        assert reward._family.name == {"encoder": "classifier"}.get(family, family)
        assert_scores_match(reward, tiny(family))


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        ("classifier", {"shard_size": "300KB"}),
        ("classifier", {"architecture": "gemma3"}),
        ("armorm", {"objectives": 3}),
        ("qrm", {"objectives": 19}),
        ("athene", {"architecture": "LlamaForSequenceClassification"}),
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
    checkpoint = families.BUILDERS[family](tmp_path, **variant)
    assert_scores_match(RewardModel(**checkpoint.settings), checkpoint)


def test_a_folder_stands_for_its_one_raw_file(tiny):
    checkpoint = tiny("trlx")
    assert_scores_match(RewardModel(Path(checkpoint.path).parent, **checkpoint.options), checkpoint)


@pytest.mark.parametrize(
    "name", ["Llama-3.1-Nemotron-70B-Reward-HF", "models--nvidia--Llama-3.3-Nemotron-70B-Reward/snapshots/1f"]
)
def test_nemotron_is_known_by_name(tmp_path, name):
    checkpoint = families.nemotron(tmp_path / name)
    assert_scores_match(RewardModel(checkpoint.path), checkpoint)


def test_the_principle_model_is_not_taken_for_one(tmp_path):
    with pytest.raises(UsageError, match="no reward head"):
        RewardModel(checkpoints.language_model(tmp_path / "Llama-3.3-Nemotron-70B-Reward-Principle")).start()


def test_the_base_and_tokenizer_of_gptj_rm_static_are_known(tmp_path, monkeypatch):
    checkpoint = families.trlx(tmp_path / "Dahoas/gptj-rm-static")
    (tmp_path / "EleutherAI").mkdir()
    Path(checkpoint.options["base"]).rename(tmp_path / "EleutherAI/gpt-j-6B")
    Path(checkpoint.options["tokenizer"]).rename(tmp_path / "gpt2")
    monkeypatch.chdir(tmp_path)  # The Hub names now resolve to local folders.
    assert_scores_match(RewardModel("Dahoas/gptj-rm-static"), checkpoint)


def test_trlx_takes_a_separator_and_lays_out_messages_as_dialogue(tiny):
    checkpoint = tiny("trlx")
    prompt, completion = checkpoints.chat("Hi", "Hello")
    found = values(RewardModel(**checkpoint.settings, separator=" "), [("a", "b"), ([prompt], [completion])])
    expected = [checkpoint.expected("a ", "b"), checkpoint.expected("\n\nHuman: Hi\n\nAssistant: ", "Hello")]
    assert found == pytest.approx(expected, abs=1e-4)


def test_trlx_names_the_speakers_in_a_completion_of_several_turns(tiny):
    checkpoint = tiny("trlx")
    prompt, *completion = *checkpoints.chat("Hi", "Hello"), *checkpoints.chat("Well?", "Yes")
    expected = checkpoint.expected("\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Well?\n\nAssistant: ", "Yes")
    found = values(RewardModel(**checkpoint.settings), [([prompt], completion)])
    assert found == pytest.approx([expected], abs=1e-4)


def test_openrlhf_normalises_when_asked(tiny):
    checkpoint = tiny("openrlhf")
    expected = [(checkpoint.expected(*pair) - 0.5) / 2 for pair in PAIRS]
    assert values(RewardModel(checkpoint.path, normalize=True), PAIRS) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "reduce"),
    [("min", min), ("mean", statistics.mean), ("product", math.prod), ("last", lambda steps: steps[-1])],
)
@pytest.mark.parametrize(("family", "count"), [("qwen_prm", 3), ("skywork_prm", 5), ("math_shepherd", 3)])
def test_a_process_model_reports_and_reduces_its_steps(tiny, family, count, name, reduce):
    checkpoint = tiny(family)
    steps = checkpoint.expected(*PAIRS[1], reduce=list)
    [score] = RewardModel(**checkpoint.settings, reduce=name).score([Sample(*PAIRS[1])])
    assert list(score.parts) == [f"step_{number + 1}" for number in range(count)]
    assert [part.value for part in score.parts.values()] == pytest.approx(steps, abs=1e-4)
    assert score.value == pytest.approx(reduce(steps), abs=1e-4)


@pytest.mark.parametrize("labels", [["bad", "good"], ["bad", "fair", "good"]])
def test_one_of_several_labels_must_be_chosen(tmp_path, labels):
    checkpoint = checkpoints.classifier(tmp_path, num_labels=len(labels), id2label=dict(enumerate(labels)))
    for label in ("good", len(labels) - 1):
        assert_scores_match(RewardModel(checkpoint.path, label=label), checkpoint)
    for label, message in [
        (None, "bad, .*good. Set label="),
        ("god", "Did you mean 'good'"),
        (3, "from 0 to"),
    ]:
        with pytest.raises(UsageError, match=message):
            RewardModel(checkpoint.path, label=label).start()


def test_labels_can_be_weighted(tmp_path):
    names = ["helpful", "right", "wordy"]
    checkpoints.classifier(tmp_path, num_labels=3, id2label=dict(enumerate(names)))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    logits = (
        model(torch.tensor([checkpoints.chat_ids(checkpoints.tokenizer(), *PAIRS[0])])).logits[0].tolist()
    )
    for label in ({"helpful": 0.5, "wordy": -2}, {0: 0.5, "2": -2}):
        [score] = RewardModel(tmp_path, label=label).score([Sample(*PAIRS[0])])
        assert score.value == pytest.approx(0.5 * logits[0] - 2 * logits[2], abs=1e-4)
        assert [score.parts[name].value for name in names] == pytest.approx(logits, abs=1e-4)
    for label, message in [
        ({"wordi": 1}, "Did you mean 'wordy'"),
        ({"right": 1, 1: 1}, "at most once"),
        ({}, "differ from 0"),
        ({"right": math.nan}, "finite"),
    ]:
        with pytest.raises(UsageError, match=message):
            RewardModel(tmp_path, label=label).start()


@pytest.mark.parametrize(("family", "last"), [("armorm", "code-readability"), ("qrm", "helpsteer-verbosity")])
def test_objectives_are_parts_that_a_trainer_logs(tiny, family, last):
    expected, logged = tiny(family).expected(*PAIRS[1], parts=True), {}
    with RewardModel(tiny(family).path) as reward:
        [score] = reward.score([Sample(*PAIRS[1])])
    assert [part.value for part in score.parts.values()] == pytest.approx(expected, abs=1e-4)
    assert list(score.parts)[-1] == last
    RewardModel(tiny(family).path)([PAIRS[1][0]], [PAIRS[1][1]], log_metric=logged.__setitem__)
    assert [value for name, value in logged.items() if last in name] == pytest.approx(expected[-1:], abs=1e-4)


def test_a_checkpoint_that_fits_two_families_is_refused(tmp_path):
    prm = families.skywork_prm(tmp_path / "copy", "Qwen2ForCausalLM")
    with pytest.raises(UsageError, match="family='value_head' or family='skywork_prm'"):
        RewardModel(prm.path).start()
    assert_scores_match(RewardModel(prm.path, family="skywork_prm"), prm)
    assert_scores_match(RewardModel(Path(prm.path).rename(tmp_path / "Skywork-o1-Open-PRM-Qwen-2.5-7B")), prm)

    plain = families.value_head(tmp_path / "side", "value_head.bin", "qwen2")
    assert_scores_match(RewardModel(plain.path), plain)

    checkpoints.edit_config(checkpoints.classifier(tmp_path / "both").path, value_head_prefix="score")
    with pytest.raises(UsageError, match="fits the families openrlhf and classifier"):
        RewardModel(tmp_path / "both").start()


def test_math_shepherd_is_known_by_name(tmp_path):
    checkpoint = families.math_shepherd(tmp_path / "math-shepherd-mistral-7b-prm")
    assert_scores_match(RewardModel(checkpoint.path), checkpoint)


def test_rrhfs_format_joins_with_a_space_as_its_script_does(tiny, tmp_path):
    checkpoint = tiny("trlx")
    config = yaml.safe_load((ROOT / "configs/models/trlx.yaml").read_text()) | checkpoint.settings
    (tmp_path / "trlx.json").write_text(json.dumps(config | {"dtype": "float32"}))
    prompt, responses = "\n\nHuman: Hi\n\nAssistant:", [" Yes\n", "", "<think>so</think> No", "the sea"]
    row = json.dumps([prompt, responses[:2], *responses[2:]])
    result = run(*COMMAND, "score", tmp_path / "trlx.json", "--format", "rrhf", input=row, check=True)
    expected = [checkpoint.expected(f"{prompt} ", response) for response in responses]
    assert json.loads(result.stdout)[0]["scores"] == pytest.approx(expected, abs=1e-4)


def test_a_config_that_is_silent_about_labels_goes_by_the_head(tmp_path):
    checkpoint = checkpoints.classifier(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({k: v for k, v in config.items() if "label" not in k}))
    assert_scores_match(RewardModel(checkpoint.path), checkpoint)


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

    merged = checkpoints.TinyCheckpoint("", lambda *pair: expected(*pair).logits.item())
    assert_scores_match(RewardModel(tmp_path / "adapter"), merged)

    checkpoints.edit_config(tmp_path / "adapter", "adapter_config.json", use_dora=True)
    with pytest.raises(UsageError, match="merge_and_unload"):
        RewardModel(tmp_path / "adapter").start()


@pytest.mark.parametrize("base", [None, "org/base"])
def test_an_adapter_is_merged_into_the_revision_that_it_was_trained_on(tmp_path, monkeypatch, base):
    import peft

    # An offline Hub cache holds two revisions of the base, which differ in their config and their weights.
    repository = tmp_path / "hub/models--org--base"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    trained_on = checkpoints.language_model(repository / "snapshots" / ("1" * 40))
    checkpoints.language_model(repository / "snapshots" / ("2" * 40), initializer_range=0.5, rms_norm_eps=0.1)
    (repository / "refs").mkdir()
    (repository / "refs/v1").write_text("1" * 40)
    (repository / "refs/main").write_text("2" * 40)

    model = transformers.AutoModelForSequenceClassification.from_pretrained(trained_on, num_labels=1)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=4, init_lora_weights=False)
    model = peft.get_peft_model(model, config, revision="v1").eval()
    model.save_pretrained(tmp_path / "adapter")
    checkpoints.edit_config(tmp_path / "adapter", "adapter_config.json", base_model_name_or_path="org/base")

    expected = model(torch.tensor([checkpoints.chat_ids(checkpoints.tokenizer(), *PAIRS[0])])).logits.item()
    reward = RewardModel(tmp_path / "adapter", base=base)
    assert values(reward, PAIRS[:1]) == pytest.approx([expected], abs=1e-4)


def test_a_value_head_beside_an_adapter(tmp_path):
    import peft

    checkpoint = families.value_head(tmp_path / "base", side_file="value_head.safetensors")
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
    paths = [families.BUILDERS[name](tmp_path / name).path for name in ("classifier", "encoder", "internlm2")]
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
