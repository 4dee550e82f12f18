"""A local judge that sees, on real vLLM, against plain forward passes.

vLLM's classes for other layouts than SmolVLM's import torchvision, which this environment lacks.
"""

from dataclasses import replace

import pytest
from pytest import approx

from rl_rewards import Judge, Sample
from rl_rewards.errors import UsageError
from tests.support import checkpoints
from tests.support.colocation import values
from tests.support.vision import TEMPLATE, noise, tiny_vision_model

QUESTION = "Tell me about the sea and the sky in this picture, and then check the result step by step."
SETTINGS = {"template": TEMPLATE, "min_label_probability": 0, "max_length": 512, "dtype": "float32"}
A, B, WIDE = noise(1), noise(2), noise(3, (96, 24))


def shown(pictures, reply="The sea."):
    return Sample(QUESTION, reply, info={"images": pictures})


def test_scores_equal_a_plain_forward_pass(tmp_path):
    plain = tiny_vision_model(tmp_path, "idefics3")
    cases = [
        (reply, pictures) for reply in ("The sea.", "no") for pictures in ([A], [B], [], [WIDE, A], [A, WIDE])
    ]
    expected = [plain.expected(QUESTION, reply, pictures) for reply, pictures in cases]
    samples = [shown(pictures, reply) for reply, pictures in cases]
    with Judge(plain.path, engine="vllm", **SETTINGS) as judge:
        assert values(judge.score(samples)) == approx(expected, abs=1e-4)
        # These read vLLM's caches.
        assert values(judge.score(samples[::-1])) == approx(expected[::-1], abs=1e-4)
        with_token = [shown(pictures, "<image> <image>") for pictures in ([A], [])]
        assert [score.status for score in judge.score(with_token)] == ["ok", "ok"]

        engine = judge._engine_thread.engine
        logprobs, sent = engine.logprobs, []
        engine.logprobs = lambda prompts, token_ids: sent.extend(prompts) or logprobs(prompts, token_ids)
        judge.score([shown([WIDE])])
        (prompt,) = sent

        # A picture that vLLM lays out in another way than we expect is refused, and the process lives on.
        process = engine._process
        one_token_more = replace(prompt.opening, ids=(*prompt.opening.ids, 30))
        with pytest.raises(UsageError, match=r"other tokens than the model's own processor.*transformers"):
            logprobs([replace(prompt, opening=one_token_more)], [30])
        (written,) = engine.generate([prompt], 6, [])
        assert engine._process is process
    inputs = plain.inputs(TEMPLATE.format(question=QUESTION, response="The sea."), [WIDE])
    generated = plain.model.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=None)
    assert written == generated[0, -6:].tolist()


def test_a_missing_weight_is_refused_before_vllm_starts(tmp_path):
    plain = tiny_vision_model(tmp_path, "idefics3")
    checkpoints.edit_weights(tmp_path, {"model.connector.modality_projection.proj.weight": None})
    with pytest.raises(UsageError, match="lacks 32,768 of the model's parameters"):
        Judge(plain.path, engine="vllm", **SETTINGS).start()
