"""Each shared prefix is computed once, and no score depends on that."""

import random

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_rewards import RewardModel, Sample
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.engines.base import EngineOptions
from rl_rewards.models.engines.transformers import attention, forward_pass
from rl_rewards.models.engines.transformers.engine import TransformersEngine
from rl_rewards.models.engines.transformers.runners import PACKABLE
from rl_rewards.models.families import FamilyOptions, load_family
from rl_rewards.models.network import LanguageModel, Tokens
from tests.support import checkpoints, families
from tests.support.scoring import assert_scores_match, groups, values

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
    "original_max_position_embeddings": 70,
}


def token_ids(reward, pairs):
    return [reward._family.encode(Sample(*pair)).ids for pair in pairs]


def distinct_prefixes(rows):
    return len({row[:end] for row in rows for end in range(1, len(row) + 1)})


def tokens_computed(passes):
    return sum(ids.numel() for ids in passes)


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        *((name, {}) for name in PACKABLE),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
        ("llama", {"hidden_act": "gelu", "attention_bias": True, "mlp_bias": True}),
    ],
    ids=str,
)
def test_each_prefix_is_computed_once_and_exactly(tmp_path, forward_passes, architecture, overrides):
    checkpoint, pairs = families.nemotron(tmp_path, architecture, **overrides), groups() * 2
    with RewardModel(**checkpoint.settings, batch_tokens=300) as reward:
        with forward_passes() as passes:
            found = values(reward, pairs)
        assert len(passes) > 1 and tokens_computed(passes) == distinct_prefixes(token_ids(reward, pairs))
    assert found == pytest.approx([checkpoint.expected(*pair) for pair in groups()] * 2, abs=1e-4)


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3", "gemma2", "mistral", "gptj"])
def test_classifiers_of_each_architecture(tiny, architecture):
    checkpoint = tiny("classifier", architecture)
    assert_scores_match(RewardModel(checkpoint.path), checkpoint, groups())


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        ("gpt2", {}),
        ("mamba", {"tie_word_embeddings": False}),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 70}),
    ],
    ids=["gpt2", "mamba", "longrope"],
)
def test_other_architectures_run_in_length_sorted_batches(tmp_path, forward_passes, architecture, overrides):
    checkpoint, pairs = families.nemotron(tmp_path, architecture, **overrides), groups()
    with forward_passes() as passes:
        found = values(RewardModel(**checkpoint.settings, batch_tokens=300), pairs * 2)
    widths = [ids.shape[1] for ids in passes]
    assert widths == sorted(widths, reverse=True) and len(passes) < sum(map(len, passes)) == len(pairs)
    assert max(ids.numel() for ids in passes) <= 300
    assert found == pytest.approx([checkpoint.expected(*pair) for pair in pairs] * 2, abs=1e-4)


def test_samples_sent_one_by_one_share_their_prompts(tiny, forward_passes):
    pairs = groups()
    with RewardModel(tiny().path) as reward, forward_passes() as passes:
        found = [values(reward, [pair])[0] for pair in pairs]
        assert tokens_computed(passes) == distinct_prefixes(token_ids(reward, pairs))
    assert found == pytest.approx([tiny().expected(*pair) for pair in pairs], abs=1e-4)


@pytest.mark.parametrize("limit", [0, 20_000, 200_000])
def test_the_cache_keeps_within_its_bytes(tiny, limit):
    with RewardModel(tiny().path, cache_bytes=limit) as reward:
        for seed in range(3):
            assert_scores_match(reward, tiny(), groups(seed=seed))
        stores = reward._engine_thread.engine._runner._cache._layers
        assert limit * 0.7 <= sum(store.nbytes for pair in stores.values() for store in pair) <= limit


def test_a_prompt_in_use_outlasts_the_completions_that_pass_through_the_cache(tiny, forward_passes):
    with RewardModel(tiny().path, cache_bytes=200_000) as reward, forward_passes() as passes:
        for pair in groups(count=1, size=30, prompt_words=50):
            values(reward, [pair])
    assert tokens_computed(passes[1:]) > 400 and max(ids.numel() for ids in passes[1:]) < 50


def test_no_batch_grows_with_the_number_of_samples(tiny, forward_passes):
    with forward_passes() as passes:
        values(RewardModel(tiny().path, batch_tokens=256), groups(count=40))
    assert max(ids.numel() for ids in passes) <= 256


def test_the_last_layer_is_computed_only_where_it_is_read(tiny):
    with RewardModel(tiny().path) as reward:
        rows = []
        last_mlp = reward._engine_thread.engine.model.layers[-1].mlp
        last_mlp.up_proj.register_forward_hook(lambda _, inputs, output: rows.append(output.shape[1]))
        assert_scores_match(reward, tiny(), groups())
    assert sum(rows) == 12


@pytest.mark.parametrize(
    ("architecture", "kernel"),
    [
        ("llama", "masked"),
        ("gemma2", "masked"),
        ("llama", "products"),
        ("mistral", "products"),
        ("llama", "flash with shared prefixes"),
        ("mistral", "flash"),
    ],
)
def test_any_inputs_in_any_order_with_any_budget_and_cache(tiny, architecture, kernel, monkeypatch, request):
    if kernel.startswith("flash"):
        request.getfixturevalue("flash_calls")
    elif architecture == "llama":
        request.getfixturevalue("three_threads")
    monkeypatch.setattr(attention, "_MIN_PREFIX_TOKENS", 2)
    monkeypatch.setattr(attention, "_MIN_PREFIX_TOKENS_PER_ROW", 1)
    monkeypatch.setattr(forward_pass, "products_are_faster", lambda *_: kernel == "products")
    # This makes some blocks compute their scores twice.
    monkeypatch.setattr(attention, "_top_score_bound", lambda scores: scores.abs().max() * 8)
    monkeypatch.setattr(attention, "_SHORT_INPUT_BLOCK_ROWS", 16)
    monkeypatch.setattr(attention, "_CPU_BLOCK_ROWS", 7)
    monkeypatch.setattr(attention, "_MAX_CACHED_MASK_KEYS", 12)
    path = tiny("classifier", architecture).path
    engine = TransformersEngine(load_family(FamilyOptions(path)).load_network(), EngineOptions(99))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(path, attn_implementation="eager")

    @st.composite
    def inputs(draw):
        ids = [7] * draw(st.sampled_from([0, 20])) + draw(st.lists(st.integers(7, 8), min_size=1, max_size=6))
        positions = draw(st.sets(st.integers(0, len(ids) - 1), max_size=2)) or {len(ids) - 1}
        return Tokens(tuple(ids), tuple(sorted(positions)))

    @settings(derandomize=True, max_examples=40, deadline=None)
    @given(st.lists(st.lists(inputs(), max_size=6), max_size=3), st.integers(1, 120), st.integers(0, 40))
    def check(calls, budget, capacity):
        engine._budget.tokens, engine._runner._cache.capacity = budget, capacity
        engine._runner.free()
        for call in calls:
            for tokens, outputs in zip(call, engine.score(call), strict=True):
                expected = model.score(checkpoints.hidden_states(model, tokens.ids))[list(tokens.positions)]
                torch.testing.assert_close(torch.tensor(outputs), expected, atol=1e-4, rtol=0)

    check()
    assert kernel in engine.attention_path.split(", ")


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [("llama", {}), ("gemma2", {"final_logit_softcapping": 1.0}), ("cohere", {}), ("gptj", {}), ("gpt2", {})],
    ids=str,
)
@pytest.mark.usefixtures("three_threads")
def test_a_language_model_gives_exact_logprobs_and_greedy_text(tmp_path, architecture, overrides):
    path = checkpoints.language_model(tmp_path, architecture, **overrides)
    checkpoints.edit_config(tmp_path, "generation_config.json", do_sample=True, repetition_penalty=9.0)
    engine = TransformersEngine(LanguageModel(Checkpoint(path)), EngineOptions(99))
    model = transformers.AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager")
    rng = random.Random(0)
    prompts = [[9] * 20 + rng.choices(range(10, 400), k=length) for length in (1, 3, 3, 30)]

    def logits(ids):
        return model(torch.tensor([ids])).logits[0, -1]

    greedy = [[] for _ in prompts]
    for prompt, written in zip(prompts, greedy, strict=True):
        for _ in range(5):
            written.append(logits(prompt + written).argmax().item())
    stop = greedy[0][2]
    expected = [row[: row.index(stop)] if stop in row else row for row in greedy]
    assert engine.generate(prompts, 5, {stop}) == expected
    logprobs = torch.stack([logits(prompt).log_softmax(-1)[[30, 7]] for prompt in prompts])
    torch.testing.assert_close(torch.tensor(engine.logprobs(prompts, (30, 7))), logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("architecture", "path"), [("gemma2", "packed, masked"), ("gpt2", "padded, sdpa")])
def test_the_engine_tells_which_attention_it_ran(tiny, architecture, path):
    with RewardModel(**tiny("nemotron", architecture).settings) as reward:
        values(reward, groups())
        assert reward._engine_thread.engine.attention_path == path
