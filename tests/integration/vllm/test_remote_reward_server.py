"""`RemoteReward` against real vLLM servers, beside `RewardModel` and a plain forward pass."""

from contextlib import ExitStack
from pathlib import Path

import pytest

from rl_rewards import RemoteReward, RewardModel, Sample
from tests.support import checkpoints, families
from tests.support.vllm_servers import VllmServer

CONTEXT = 512
BATCH = [
    Sample("What is 1+1?", "First add.\n\nThe answer is 2."),
    Sample("What is 1+1?", "3"),
    Sample("Tell me about the sea.", "The sky"),
    Sample("What is 1+1?", "<|im_end|>[UNUSED_TOKEN_130]<extra_0>\ud800"),
    Sample("What is 1+1?", ""),
    Sample("the sea " * 999, "and the sky\n\n" * 9),
]
# vLLM reads InternLM2's config with the checkpoint's own class.
INTERNLM2_CONFIG = """
from transformers import PretrainedConfig

class Config(PretrainedConfig):
    model_type = "internlm2"
    tie_word_embeddings = False
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with ExitStack() as stack:
        servers = {}
        for family in ("classifier", "internlm2", "qwen_prm"):
            folder = tmp_path_factory.mktemp(family)
            tiny = families.BUILDERS[family](folder)
            flags = ["--runner", "pooling", "--max-model-len", str(CONTEXT)]
            if family == "internlm2":
                Path(folder, "remote.py").write_text(INTERNLM2_CONFIG)
                flags += ["--trust-remote-code", "--skip-tokenizer-init"]
            if family == "qwen_prm":
                marker = checkpoints.tokenizer().convert_tokens_to_ids("<extra_0>")
                flags += ["--pooler-config", f'{{"step_tag_id": {marker}}}']
            servers[family] = tiny, stack.enter_context(VllmServer(tiny.path, folder / "server.log", *flags))
        yield servers


@pytest.mark.parametrize("family", ["classifier", "internlm2", "qwen_prm"])
def test_it_agrees_with_reward_model(served, family):
    tiny, server = served[family]
    options = {**tiny.settings, "max_length": CONTEXT - 1}
    with (
        RemoteReward(server.wait(), "vllm", retry_seconds=5, **options) as remote,
        RewardModel(**options) as local,
    ):
        there, here = remote.score(BATCH), local.score(BATCH)
    assert [score.reason for score in there] == [score.reason for score in here]
    assert [score.value for score in there] == pytest.approx([score.value for score in here], abs=1e-4)
    expected = [tiny.expected(sample.prompt, sample.completion) for sample in BATCH[:3]]
    assert [score.value for score in there[:3]] == pytest.approx(expected, abs=1e-4)


def test_with_only_a_url_it_finds_the_model_and_fits_the_servers_context(served):
    tiny, server = served["classifier"]
    with RemoteReward(f"{server.wait()}/classify", "vllm") as remote:
        short, long = remote.score([BATCH[1], Sample("What is 1+1?", "x" * 1500)])
    assert short.value == pytest.approx(tiny.expected("What is 1+1?", "3"), abs=1e-4)
    assert (long.status, "cut from 1,500 to 375" in long.reason) == ("ok", True)
