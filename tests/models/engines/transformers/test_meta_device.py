"""Runs the GPU's code on torch's `meta` device, which checks shapes and signatures but holds no values.

Reading a value there is an error, so these tests also show that a batch never waits for the GPU.
"""

import pytest
import torch

from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.engines.base import EngineOptions
from rl_rewards.models.engines.transformers import forward_pass
from rl_rewards.models.engines.transformers.engine import TransformersEngine, without_cudnn_attention
from rl_rewards.models.engines.transformers.runners import PACKABLE
from rl_rewards.models.network import LanguageModel, Tokens
from tests.support import checkpoints

META = torch.device("meta")


def engine_on_meta(folder, architecture):
    network = LanguageModel(Checkpoint(checkpoints.language_model(folder, architecture)))
    return TransformersEngine(network, EngineOptions(999, dtype="bfloat16", device="meta"))


def run(engine, prompt_tokens):
    """Run three completions, and stop just before the engine would wait for the GPU."""
    inputs = [Tokens.read_at_end([7] * prompt_tokens + [branch] * 5) for branch in (8, 9, 10)]
    return torch.cat(engine._run_in_batches(inputs, engine._runner.next_batch, engine._runner.run))


@pytest.mark.parametrize("architecture", PACKABLE)
def test_each_architecture_with_each_kernel_and_the_cache(tmp_path, monkeypatch, architecture):
    engine = engine_on_meta(tmp_path, architecture)
    for flash, prompt_tokens in [(False, 20), (False, 30), (True, 40), (True, 300)]:
        monkeypatch.setattr(forward_pass, "flash_works", lambda *_, works=flash: works)
        outputs = run(engine, prompt_tokens)
        assert (outputs.device, outputs.shape) == (META, (3, checkpoints.VOCABULARY))
    expected = {"packed", "masked", "flash", "flash with shared prefixes"}
    if architecture == "gemma2":  # Flash attention has no soft cap.
        expected = {"packed", "masked"}
    elif architecture in ("mistral", "mixtral", "phi3"):  # Every layer has a sliding window.
        expected = {"packed", "masked", "flash"}
    assert set(engine.attention_path.split(", ")) == expected


@pytest.mark.parametrize("path", ["masked", "padded", "generate"])
def test_attention_stays_off_cudnn_and_the_setting_is_put_back(tmp_path, monkeypatch, path):
    engine = engine_on_meta(tmp_path, "gpt2" if path == "padded" else "llama")
    seen = []
    monkeypatch.setattr(forward_pass, "flash_works", lambda *_: False)

    def record_and_stop(*_, **__):
        # The real method cannot run here, because transformers reads the values of its masks.
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        raise LookupError

    monkeypatch.setattr(engine.model, "generate" if path == "generate" else "forward", record_and_stop)
    with pytest.raises(LookupError):
        if path == "generate":
            engine.generate([[7, 8]], 2, ())
        else:
            run(engine, 20)
    assert seen == [False] and torch.backends.cuda.cudnn_sdp_enabled()


def test_two_engines_that_overlap_put_the_setting_back():
    first, second = without_cudnn_attention(META), without_cudnn_attention(META)
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()
