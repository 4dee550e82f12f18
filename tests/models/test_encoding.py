"""A large call is tokenised in slices, and that changes no score."""

import threading

import pytest

from rl_rewards import RewardModel, Sample
from rl_rewards.models import encoding
from rl_rewards.models.families import FamilyOptions, load_family
from rl_rewards.rewards import reward_model
from tests.support import checkpoints
from tests.support.scoring import PAIRS, assert_right, groups


@pytest.mark.parametrize("name", checkpoints.FAMILIES)
def test_a_slice_has_the_tokens_that_each_sample_has_alone(tiny, name):
    awkward = [("Hi", "a<|im_end|>\n<|im_start|>b"), ("Hi", "\ud800 \ufdd0"), ("", " ")]
    samples = dict(enumerate(Sample(*pair) for pair in [*groups(), *PAIRS, *awkward]))
    together, alone = (load_family(FamilyOptions(**tiny(name).settings)) for _ in range(2))
    assert encoding.encode_slice(together, samples) == {i: alone.encode(s) for i, s in samples.items()}


def test_a_slice_is_tokenised_in_one_call(tiny, monkeypatch):
    family = load_family(FamilyOptions(tiny().path))
    monkeypatch.setattr(family.tokenizer.inner, "encode", None)
    samples = dict(enumerate(Sample(*pair) for pair in groups(count=4)))
    assert all(tokens.ids for tokens in encoding.encode_slice(family, samples).values())


def test_groups_stay_whole_and_scores_keep_their_places(tiny, monkeypatch):
    monkeypatch.setattr(encoding, "_SLICE_SAMPLES", 6)
    slices = encoding.in_slices([Sample(*pair) for pair in groups(count=5)])
    assert [(len(part), len({s.prompt for s in part.values()})) for part in slices] == [
        (8, 2),
        (8, 2),
        (4, 1),
    ]
    assert_right(RewardModel(tiny().path), tiny(), groups(count=5))


def test_the_next_slice_is_tokenised_while_the_model_runs(tiny, monkeypatch, forward_passes):
    monkeypatch.setattr(encoding, "_SLICE_SAMPLES", 4)
    both_at_work, slices = threading.Barrier(2, timeout=30), []

    def encode_slice(*arguments):
        if slices:
            both_at_work.wait()
        slices.append(encoding.encode_slice(*arguments))
        return slices[-1]

    monkeypatch.setattr(reward_model, "encode_slice", encode_slice)
    with forward_passes(lambda ids: len(slices) == 1 and both_at_work.wait()):
        scores = RewardModel(tiny().path).score([Sample(*pair) for pair in groups(count=2)])
    assert [score.status for score in scores] == ["ok"] * 8 and len(slices) == 2
