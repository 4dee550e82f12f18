"""The short cut for simple messages gives the same reading as the general path."""

import random

import pytest

from rl_rewards import Format, Sample
from rl_rewards.chat import channels, markers, rollout, simple, thinking
from rl_rewards.chat.tags import NO_TAGS
from rl_rewards.core import call
from rl_rewards.core.call import closes_unopened_thinking
from rl_rewards.core.sample import read
from tests.support.templates import assistant

USUAL_PIECES = ["<think>", "</think>", "<answer>", "</answer>", "<answer>4</answer>", " ", "\n", "x < 1", "4"]
RARE_PIECES = [
    *markers.tags_in_replies(NO_TAGS),
    *simple.CUES,
    *channels.BARE_CUES,
    *("`", "```", "\n```\n", "~~~\n", "<response>", "</response>", "[f(a=1)]", "functools["),
    *("<|channel|>final<|message|>", "analysisHm", "final4", "assistant", "assistantfinal", "tool\n"),
    *("}ipython\n\n", "python to=assistantanalysis", " to=functions.f", '{"name": "f", "parameters": {}}'),
    *("<b>", "<", ">", "[", "{", "x" * 2100),
]
PREFILLS = [None, "", "<think>", "<think>\nOkay,", "[THINK]", thinking.HARMONY.open]


def random_samples(seed, count):
    rng = random.Random(seed)

    def pieces():
        choices = [RARE_PIECES if rng.random() < 0.15 else USUAL_PIECES for _ in range(rng.randrange(4))]
        return "".join(map(rng.choice, choices))

    samples = []
    for _ in range(count):
        text = rng.choice(["", "<think>"]) + pieces() + rng.choice(["", "</think>"]) + pieces()
        samples.append(Sample("q", rng.choice([text, [assistant(text)]]), prefill=rng.choice(PREFILLS)))
    return samples


def readings(sample):
    return [
        closes_unopened_thinking(sample),
        read(sample).may_be_draft,
        read(sample).inline_results,
        sample.final_text,
        read(sample).exposed_text,
        [(turn.text, turn.reply, turn.thinking_tags, turn.is_still_thinking) for turn in read(sample).turns],
    ]


def verdicts(samples):
    # An unknown prefill would make the reward refuse such a mixed batch.
    rewards = [Format(prefill=""), Format(answer=True, prefill="")]
    return [reward.score(samples) for reward in rewards]


@pytest.mark.parametrize("seed", range(3))
def test_simple_messages_read_as_all_others_do(seed, monkeypatch):
    samples = random_samples(seed, 3000)
    quick_readings, quick_verdicts = list(map(readings, samples)), verdicts(samples)
    assert 500 < sum(read(sample).read_simple() is not None for sample in samples) < 2500

    monkeypatch.setattr(rollout, "read_simple_message", lambda text, markup, opened: None)
    samples = random_samples(seed, 3000)
    for sample, quick in zip(samples, quick_readings, strict=True):
        assert readings(sample) == quick, sample
    assert verdicts(samples) == quick_verdicts


@pytest.mark.parametrize("text", ["0 < x in [1, 2], so x > 0.", "<think>Hm</think><answer>4</answer>"])
@pytest.mark.parametrize("prefill", [None, "", "<think>"])
def test_a_simple_message_is_searched_for_tags_once(text, prefill, monkeypatch):
    searched, find_cues = [], simple.find_cues

    def counting_find_cues(text):
        searched.append(text)
        return find_cues(text)

    monkeypatch.setattr(rollout, "find_cues", counting_find_cues)
    monkeypatch.setattr(call, "find_cues", counting_find_cues)
    text = text.removeprefix(prefill or "")
    Format(prefill=prefill).score([Sample("q", text), Sample("q", [assistant(text)])])
    assert searched.count(text) == 2
