"""A reward model's raw score."""

import asyncio
import dataclasses
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated

from rl_rewards.core.check import Check
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.models.check.published import published_rows
from rl_rewards.models.encoding import Encoded, encode_slice, in_slices
from rl_rewards.models.engine_reward import LOADING, EngineReward, ModelName, one_of
from rl_rewards.models.families import FAMILIES, load_family
from rl_rewards.models.families.base import Family, FamilyOptions, LabelChoice, Reduction
from rl_rewards.models.network import Tokens
from rl_rewards.rewards.text_only import refuse_images
from rl_rewards.runtime.loop import in_thread

FamilyName = Annotated[str, one_of(FAMILIES)]


@settings
class RewardModel(EngineReward):
    """Runs a reward model here and gives its raw score, with the tokens and the head that its authors used.

    The score is on the model's own scale, and higher is better. It needs the `models` extra. The weights
    load at first use, or at `start()`.

    Args:
        model: A Hub name, a folder or one file of weights.
        engine: "transformers", or "vllm", which runs in a process of its own.
        family: How the checkpoint gives a score, such as "classifier", "internlm2" or "qwen_prm". By
            default it is detected.
        tokenizer: A tokenizer's name or folder, in place of the model's own.
        base: The model whose config fits bare weights, or that a LoRA adapter belongs to.
        dtype: "float32", "bfloat16" or "float16". "auto" is the checkpoint's on a GPU, and float32 on a CPU.
        device: "cpu", "cuda" or one GPU, such as "cuda:1". "auto" is this rank's GPU, or else the CPU.
        colocate: Keep the weights in host memory, and borrow the trainer's GPU only while scoring.
        separator: What goes between the prompt and the completion if there is no chat template.
        label: For a classifier with several outputs, the name or index of the one to read, or a weight for
            each name that counts.
        normalize: For an OpenRLHF model, apply the mean and the standard deviation in its config.
        reduce: For a model that scores each step, how steps make one score: "min" (the default), "mean",
            "product" or "last".
        images: False scores the text of samples that have pictures. Otherwise such samples are an error.
        revision: A branch, tag or commit of `model` on the Hub.
        trust_remote_code: Allow the checkpoint's or the tokenizer's own code to run.
        max_length: The most tokens in an input. A longer one loses its start.
        device_map: For "transformers", how to spread the model over several GPUs, such as "auto".
        tensor_parallel_size: For "vllm", how many GPUs to split the model over.
        batch_tokens: The most tokens in one forward pass. Lower it to save memory.
        cache_bytes: The size of the cache that keeps prompts between calls, such as "4GiB".
        engine_args: Further arguments for `from_pretrained`, or for vLLM.

    Example:
        >>> from rl_rewards import RewardModel, Sample
        >>> reward = RewardModel("Skywork/Skywork-Reward-V2-Qwen3-0.6B")
        >>> samples = [Sample("What is 1 + 1?", reply) for reply in ("2", "3")]
        >>> right, wrong = reward.score(samples)  # doctest: +SKIP
    """

    model: ModelName
    _: dataclasses.KW_ONLY
    family: FamilyName | None = None
    tokenizer: ModelName | None = None
    base: ModelName | None = None
    separator: str = ""
    label: LabelChoice | None = None
    normalize: bool = False
    reduce: Reduction | None = None
    images: bool | None = None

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
        if self.images is not False:
            refuse_images(self.__name__, samples)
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
