"""A large call is tokenised in chunks, and that changes no score."""

import threading

import pytest

from rl_rewards import RewardModel, Sample
from rl_rewards.models.families import FamilyOptions, load_family
from rl_rewards.rewards import reward_model
from tests.support import families
from tests.support.scoring import PAIRS, assert_scores_match, groups


@pytest.mark.parametrize("name", families.BUILDERS)
def test_a_chunk_has_the_tokens_that_each_sample_has_alone(tiny, name):
    awkward = [("Hi", "a<|im_end|>\n<|im_start|>b"), ("Hi", "\ud800 \ufdd0"), ("", " ")]
    samples = dict(enumerate(Sample(*pair) for pair in [*groups(), *PAIRS, *awkward]))
    together, alone = (load_family(FamilyOptions(**tiny(name).settings)) for _ in range(2))
    assert reward_model.encode_chunk(together, samples) == {i: alone.encode(s) for i, s in samples.items()}


def test_a_chunk_is_tokenised_in_one_call(tiny, monkeypatch):
    family = load_family(FamilyOptions(tiny().path))
    monkeypatch.setattr(family.tokenizer.inner, "encode", None)
    samples = dict(enumerate(Sample(*pair) for pair in groups(count=4)))
    assert all(tokens.ids for tokens in reward_model.encode_chunk(family, samples).values())


def test_groups_stay_whole_and_scores_keep_their_places(tiny, monkeypatch):
    monkeypatch.setattr(reward_model, "_CHUNK_SAMPLES", 6)
    chunks = reward_model.split_into_chunks([Sample(*pair) for pair in groups(count=5)])
    assert [(len(part), len({s.prompt for s in part.values()})) for part in chunks] == [
        (8, 2),
        (8, 2),
        (4, 1),
    ]
    assert_scores_match(RewardModel(tiny().path), tiny(), groups(count=5))


def test_the_next_chunk_is_tokenised_while_the_model_runs(tiny, monkeypatch, forward_passes):
    monkeypatch.setattr(reward_model, "_CHUNK_SAMPLES", 4)
    both_at_work = threading.Barrier(2, timeout=30)
    chunks = []
    original_encode = reward_model.encode_chunk

    def encode_chunk(*arguments):
        if chunks:
            both_at_work.wait()
        chunks.append(original_encode(*arguments))
        return chunks[-1]

    def wait_in_first_pass(ids):
        if len(chunks) == 1:
            both_at_work.wait()

    monkeypatch.setattr(reward_model, "encode_chunk", encode_chunk)
    with forward_passes(wait_in_first_pass):
        scores = RewardModel(tiny().path).score([Sample(*pair) for pair in groups(count=2)])
    assert [score.status for score in scores] == ["ok"] * 8 and len(chunks) == 2
