"""Tokenising a large call a slice at a time, so that the engine can work on one while the next is made."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.errors import FatalError
from rl_rewards.models.families.base import Family
from rl_rewards.models.families.layout import chat_text
from rl_rewards.models.network import Tokens

Encoded = dict[int, Tokens | Score]  # by place in the call

_SLICE_SAMPLES = 256
_MIN_THREADED_SAMPLES = 16


def in_slices(samples: Sequence[Sample]) -> list[dict[int, Sample]]:
    """At least one slice of samples by their places. Those with the same prompt stay together."""
    if len(samples) <= _SLICE_SAMPLES:
        return [dict(enumerate(samples))]
    by_question: dict[str, dict[int, Sample]] = {}
    for place, sample in enumerate(samples):
        by_question.setdefault(sample.question, {})[place] = sample
    slices: list[dict[int, Sample]] = [{}]
    for group in by_question.values():
        if len(slices[-1]) >= _SLICE_SAMPLES:
            slices.append({})
        slices[-1].update(group)
    return slices


def encode_slice(family: Family, samples: Mapping[int, Sample]) -> Encoded:
    threaded = len(samples) >= _MIN_THREADED_SAMPLES and family.tokenizer.has_template
    with family.tokenizer.expecting(_chat_texts(family, samples.values()) if threaded else ()):
        return {place: _encode(family, sample) for place, sample in samples.items()}


def _chat_texts(family: Family, samples: Iterable[Sample]) -> Iterator[str]:
    for sample in samples:
        with suppress(Exception):  # `_encode` reports it
            yield chat_text(family.tokenizer, sample)


def _encode(family: Family, sample: Sample) -> Tokens | Score:
    """A sample that cannot be encoded fails alone, and this rank still meets the others at the engine."""
    try:
        return family.encode(sample)
    except FatalError:
        raise
    except Exception as error:
        return Score.failed(error)
