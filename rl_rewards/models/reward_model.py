"""A reward model's raw score."""

import asyncio
import dataclasses
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated

from rl_rewards.core.check import Check
from rl_rewards.core.notices import warn_of_images
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.models.check.published import published_rows
from rl_rewards.models.encoding import Encoded, encode_slice, in_slices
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
from rl_rewards.models.families.base import Family, FamilyOptions, LabelChoice, Reduction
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
    label: LabelChoice | None = None
    normalize: bool = False
    reduce: Reduction | None = None

    @property
    def traits(self) -> Traits:
        family = vars(self).get("_family")
        # Until it is loaded, a trainer learns the parts from the scores. A process model's are too many.
        unloaded = () if self.reduce else None
        return dataclasses.replace(super().traits, parts=family.part_names if family else unloaded)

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
        scores: dict[int, Score] = {}
        first, *later = in_slices(samples)
        encoded = await in_thread(encode_slice, family, first)

        async def score(encoded: Encoded) -> None:
            inputs = [item for item in encoded.values() if isinstance(item, Tokens)]
            outputs = iter(await host.call("score", inputs))
            for place, item in encoded.items():
                scores[place] = family.score(item, next(outputs)) if isinstance(item, Tokens) else item

        async with host.awake():
            for following in later:
                encoding = asyncio.ensure_future(in_thread(encode_slice, family, following))
                try:
                    await score(encoded)
                    encoded = await encoding
                finally:
                    encoding.cancel()
            await score(encoded)
        return [scores[place] for place in range(len(samples))]

    def self_check(self) -> Iterator[Check]:
        from rl_rewards.models.check.engine import EngineCheck

        self.start()
        family = self._family
        engine = EngineCheck(self._host, f"{family.name} family", family.encode)
        yield from engine.while_loaded()
        yield from published_rows(self, family.options)
        self.close()
        yield from engine.once_closed()

    @cached_property
    def _family(self) -> Family:
        names = (field.name for field in dataclasses.fields(FamilyOptions))
        return load_family(FamilyOptions(**{name: getattr(self, name) for name in names}))
