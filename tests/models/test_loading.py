"""A model that cannot give the right score gives an error that names the cause."""

import os
import pickle
import sys

import pytest
import torch
import transformers

from rl_rewards import Judge, RewardModel, Sample
from rl_rewards.errors import UsageError
from tests.support import checkpoints, families
from tests.support.scoring import PAIRS, assert_scores_match, groups, values

REMOTE_CODE = """
import pathlib, types, torch, transformers
pathlib.Path({ran!r}).touch()

class Config(transformers.LlamaConfig):
    model_type = "doubled"

class Model(transformers.LlamaPreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.model = transformers.LlamaModel(config)
        self.score = torch.nn.Linear(config.hidden_size, 1, bias=False)
        self.post_init()

    def forward(self, **inputs):
        return types.SimpleNamespace(logits=2 * self.score(self.model(**inputs).last_hidden_state[:, -1]))
"""


def refused(message, **settings):
    with pytest.raises(UsageError, match=message):
        RewardModel(**settings).score([Sample("a", "b")])


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("classifier", {"score.weight": None}, "no reward head: score.weight is missing"),
        ("classifier", {"score.weight": torch.ones(3, 128)}, "has 3 outputs"),
        ("classifier", {"score.weight": torch.ones(1, 64)}, "64 wide"),
        ("classifier", {"model.norm.weight": None}, "lacks weights.*norm.weight"),
        ("classifier", {"model.norm.weight": torch.ones(5)}, "another shape.*norm.weight"),
        ("classifier", {"model.layers.2.mlp.up_proj.weight": torch.ones(1)}, "not be loaded.*layers.2"),
        ("classifier", {"gating.weight": torch.ones(1)}, "not be loaded.*gating.weight"),
        ("encoder", {"classifier.weight": None}, "lacks weights.*classifier.weight"),
        ("nemotron", {"lm_head.weight": None}, "lm_head.weight is missing"),
        ("nemotron", {"v_head.weight": torch.ones(1, 128)}, "not be loaded.*v_head"),
        ("internlm2", {"v_head.weight": None}, "v_head.weight is missing"),
        ("openrlhf", {"score.weight": None}, "score.weight is missing"),
        ("value_head", {"v_head.summary.bias": None}, "lacks its v_head.summary.bias"),
        ("armorm", {"gating.layers.1.bias": None}, "gating.layers.1.bias is missing"),
        ("armorm", {"regression_layer.weight": torch.ones(5, 128)}, r"its config says \[19, 128\]"),
        ("qrm", {"gating.layers.2.running_var": None}, "running_var is missing"),
        ("qrm", {"gating.layers.0.bias": torch.ones(48)}, "not be loaded.*gating.layers.0.bias"),
        ("qwen_rm", {"score.2.bias": None}, "a weight and a bias"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else value[:12],
)
def test_missing_and_stray_weights(tmp_path, family, changes, message):
    checkpoint = families.BUILDERS[family](tmp_path)
    checkpoints.edit_weights(tmp_path, changes)
    refused(message, **checkpoint.settings)


def test_a_plain_language_model(tiny):
    refused('no reward head.*family="nemotron".*Judge', model=tiny("nemotron").path)
    refused("no reward head: score.weight is missing", model=tiny("nemotron").path, family="classifier")


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("config.json", "no config.json.*base="),
        ("tokenizer*", "tokenizer="),
        ("model-00001*", "lacks model-00001"),
        ("model*", "has no weights"),
    ],
)
def test_missing_files(tmp_path, pattern, message):
    checkpoints.classifier(tmp_path, shard_size="300KB")
    for path in tmp_path.glob(pattern):
        path.unlink()
    refused(message, model=tmp_path)


@pytest.mark.parametrize("family", ["classifier", "trlx"])
def test_a_download_that_was_cut_short(tmp_path, family):
    checkpoint = families.BUILDERS[family](tmp_path)
    os.truncate(max(tmp_path.iterdir(), key=lambda path: path.stat().st_size), 5000)
    refused("damaged", **checkpoint.settings)


def test_a_pickle_cannot_run_code(tiny, tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"v_head.weight": Code()}, tmp_path / "model.pt")
    refused("weights_only", model=tmp_path / "model.pt", **tiny("trlx").options)
    assert not (tmp_path / "ran").exists()


def test_remote_code_runs_only_when_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    checkpoint = checkpoints.classifier(tmp_path / "model")
    (tmp_path / "model/own.py").write_text(REMOTE_CODE.format(ran=str(tmp_path / "ran")))
    auto_map = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    checkpoints.edit_config(checkpoint.path, model_type="doubled", auto_map=auto_map)
    refused("trust_remote_code=True", model=checkpoint.path)
    assert not (tmp_path / "ran").exists()
    expected = [2 * checkpoint.expected(*pair) for pair in PAIRS]
    assert values(RewardModel(checkpoint.path, trust_remote_code=True), PAIRS) == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "/no/such/model"}, "no file or folder"),
        ({"family": "nemotorn"}, "Did you mean 'nemotron'"),
        ({"engine": "vlm"}, "Did you mean 'vllm'"),
        ({"dtype": "int8"}, "bfloat16"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:99"}, "this process sees"),
        ({"max_length": 5000}, "only 2048 positions"),
        ({"reduce": "mean"}, "takes no reduce"),
        ({"tensor_parallel_size": 2}, 'needs engine="vllm"'),
        ({"device_map": "auto", "colocate": True}, "leave device and colocate unset"),
    ],
    ids=str,
)
def test_bad_settings(tiny, settings, message):
    refused(message, **{"model": tiny().path} | settings)


def test_a_tokenizer_of_another_model(tiny, tmp_path):
    checkpoints.classifier(tmp_path, vocab_size=50)
    refused("has only 50 tokens", model=tmp_path, tokenizer=tiny().path)


def test_a_device_map_that_splits_the_model(tiny, tmp_path):
    places = {
        "embed_tokens": "cpu",
        "layers.0": "disk",
        "layers.1": "disk",
        "norm": "cpu",
        "rotary_emb": "cpu",
    }
    with RewardModel(tiny().path, device_map=places, engine_args={"offload_folder": str(tmp_path)}) as reward:
        assert reward._engine_thread.engine.model.layers[0].mlp.up_proj.weight.is_meta
        assert_scores_match(reward, tiny(), groups())
    assert_scores_match(RewardModel(tiny().path, device_map="auto"), tiny())


@pytest.mark.parametrize("family", ["classifier", "encoder", "nemotron"])
def test_the_head_runs_in_fp32_when_the_backbone_does_not(tiny, family):
    with RewardModel(**tiny(family).settings, dtype=torch.bfloat16) as reward:
        assert reward._engine_thread.engine.model.base_model.dtype == torch.bfloat16
        assert_scores_match(reward, tiny(family), within=0.1)
        found = torch.tensor(values(reward, PAIRS))
    assert (found != found.bfloat16().float()).all()


def test_it_pickles_after_use_and_starts_again_after_closing(tiny):
    reward = RewardModel(tiny().path)
    assert_scores_match(reward, tiny())
    saved = pickle.dumps(reward)
    reward.close()
    assert len(saved) < 2000
    assert_scores_match(pickle.loads(saved), tiny())
    assert_scores_match(reward, tiny())


@pytest.mark.parametrize("architecture", ["mistral3", "gemma3"])
def test_a_judge_with_a_vision_tower(tmp_path, architecture):
    model = checkpoints.random_model(transformers.AutoModelForImageTextToText, architecture)
    model.save_pretrained(tmp_path)
    checkpoints.tokenizer().save_pretrained(tmp_path)
    ids = [1, 7, 30, 200]
    with Judge(tmp_path, template="{response}", reasoning_tokens=3, min_label_probability=0) as judge:
        assert judge.score([Sample("a", "b")])[0].status == "ok"
        [found] = judge._engine_thread.engine.logprobs([ids], [9, 10])
    expected = model(input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(-1)[[9, 10]]
    assert found == pytest.approx(expected.tolist(), abs=1e-4)
