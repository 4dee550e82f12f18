"""A reward model's raw score."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated

from rl_rewards.core.notices import warn_of_images
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.errors import FatalError
from rl_rewards.models.engine_reward import (
    LOADING,
    Device,
    Dtype,
    EngineName,
    EngineReward,
    ModelName,
    one_of,
)
from rl_rewards.models.families import FAMILIES, load_family
from rl_rewards.models.families.base import Family, FamilyOptions, Reduction
from rl_rewards.models.network import Tokens
from rl_rewards.runtime.loop import in_thread

FamilyName = Annotated[str, one_of(FAMILIES)]


@settings
class RewardModel(EngineReward):
    """The score that a model's authors meant. `model` is a Hub name, a folder or a file of weights."""

    model: ModelName
    engine: EngineName = "transformers"
    family: FamilyName | None = None
    tokenizer: ModelName | None = None
    base: ModelName | None = None
    dtype: Dtype = "auto"
    device: Device = "auto"
    colocate: bool = False
    _: dataclasses.KW_ONLY
    separator: str = ""
    label: int | str | None = None
    normalize: bool = False
    reduce: Reduction | None = None

    def setup(self) -> None:
        with LOADING:
            family = self._family
        self._start_engine(family.network, family.max_length)

    def teardown(self) -> None:
        vars(self).pop("_family", None)
        super().teardown()

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        warn_of_images(self, samples)
        family, host = self._family, self._host
        encoded = await in_thread(lambda: [_encode(family, sample) for sample in samples])
        async with host.awake():
            outputs = iter(await host.call("score", [item for item in encoded if isinstance(item, Tokens)]))
        return [family.score(item, next(outputs)) if isinstance(item, Tokens) else item for item in encoded]

    @cached_property
    def _family(self) -> Family:
        names = (field.name for field in dataclasses.fields(FamilyOptions))
        return load_family(FamilyOptions(**{name: getattr(self, name) for name in names}))


def _encode(family: Family, sample: Sample) -> Tokens | Score:
    """A sample that cannot be encoded fails alone, and this rank still meets the others at the engine."""
    try:
        return family.encode(sample)
    except FatalError:
        raise
    except Exception as error:
        return Score.failed(error)
