"""`RewardModel`, which runs a reward model on this machine."""

import asyncio
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Annotated

from rl_rewards.core.check import Check
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import FatalError
from rl_rewards.models.engine_reward import LOADING, EngineReward, ModelName, one_of
from rl_rewards.models.families import FAMILIES, load_family
from rl_rewards.models.families.base import Family, FamilyOptions, LabelChoice, Reduction, chat_text
from rl_rewards.models.model_cards import model_card_rows
from rl_rewards.models.network import Tokens
from rl_rewards.rewards.text_only import refuse_images
from rl_rewards.runtime.loop import in_thread

FamilyName = Annotated[str, one_of(FAMILIES)]
# Maps a sample's index in the call to its tokens, or to a failed score if it could not be tokenised.
EncodedChunk = dict[int, Tokens | Score]

_CHUNK_SAMPLES = 256
_MIN_SAMPLES_TO_PRETOKENIZE = 16


@settings
class RewardModel(EngineReward):
    """Runs a reward model here and gives its raw score, with the tokens and the head that its authors used.

    The score is on the model's own scale, and higher is better. It needs the `models` extra. The weights
    load at first use, or at `start()`.

    Args:
        model: A Hub name, a folder or one file of weights.
        engine: What runs the model: "transformers", or "vllm", which runs in a process of its own.
        family: How the checkpoint gives a score, such as "classifier", "internlm2" or "qwen_prm". By
            default it is detected.
        tokenizer: A tokenizer's name or folder, in place of the model's own.
        base: The base model of weights that have no config, or of a LoRA adapter. An adapter's default is
            the model and the revision in its own config.
        dtype: "float32", "bfloat16" or "float16". "auto" is the checkpoint's, but float32 on a CPU or where
            the GPU lacks bfloat16. Heads always run in float32.
        device: "cpu", "cuda" or one GPU, such as "cuda:1". "auto" is this rank's GPU, or else the CPU.
        colocate: True keeps the weights in host memory, and borrows the trainer's GPU only while scoring.
        separator: What goes between the prompt and the completion if there is no chat template.
        label: For a classifier with several outputs, the name or index of the one to read, or a weight for
            each name that counts. Weighted outputs are kept in the score's `parts`.
        normalize: For an OpenRLHF model, True applies the mean and the standard deviation in its config.
        reduce: For a model that scores each step, how steps make one score: "min" (the default), "mean",
            "product" or "last".
        images: False scores the text of samples that have pictures. Otherwise such samples are an error.
        revision: A branch, tag or commit of `model` on the Hub.
        trust_remote_code: True lets a classifier's or a tokenizer's own code run.
        max_length: The most tokens in an input. The default is the model's context, but 1,024 for "trlx"
            and 4,096 for "nemotron" and "athene".
        device_map: For "transformers", how to spread the model over several GPUs, such as "auto".
        tensor_parallel_size: For "vllm", how many GPUs to split the model over.
        batch_tokens: The most tokens in one forward pass. With "transformers" the default is 8,192 on a GPU
            and 2,048 on a CPU, and it is halved for a while if memory runs out.
        cache_bytes: The size of the cache that keeps prompts between calls, such as "4GiB". With
            "transformers", 0 turns it off, and the default is 1 GiB on a GPU and 512 MiB on a CPU, up to
            32,768 tokens. An 8B Llama in bfloat16 needs 128 KiB for each token.
        engine_args: Further arguments for `from_pretrained`, such as `max_memory`, or for vLLM.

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
        # The parts are unknown until the model is loaded, so a trainer takes them from the scores. A process
        # model, which `reduce` implies, declares no parts, because it has one for each step.
        unloaded = () if self.reduce else None
        return dataclasses.replace(super().traits, parts=family.part_names if family else unloaded)

    def setup(self) -> None:
        with LOADING:
            family = self._family
        self._start_engine(family.load_network, family.max_length)

    def teardown(self) -> None:
        vars(self).pop("_family", None)
        super().teardown()

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        if self.images is not False:
            refuse_images(self.__name__, samples)
        family = self._family
        engine_thread = self._engine_thread
        scores: dict[int, Score] = {}

        async def score_chunk(encoded: EncodedChunk) -> None:
            inputs = [item for item in encoded.values() if isinstance(item, Tokens)]
            outputs = iter(await engine_thread.call("score", inputs))
            for index, item in encoded.items():
                if isinstance(item, Tokens):
                    scores[index] = family.score(item, next(outputs))
                else:
                    scores[index] = item

        first_chunk, *other_chunks = split_into_chunks(samples)
        encoded = await in_thread(encode_chunk, family, first_chunk)
        async with engine_thread.awake():
            for chunk in other_chunks:
                # Tokenise the next chunk while the engine scores the current one.
                next_encoded = asyncio.ensure_future(in_thread(encode_chunk, family, chunk))
                try:
                    await score_chunk(encoded)
                    encoded = await next_encoded
                finally:
                    next_encoded.cancel()
            await score_chunk(encoded)
        return [scores[index] for index in range(len(samples))]

    def self_check(self) -> Iterator[Check]:
        from rl_rewards.models.check import EngineCheck

        self.start()
        family = self._family
        engine_check = EngineCheck(self._engine_thread, f"{family.name} family", family.encode)
        yield from engine_check.while_loaded()
        yield from model_card_rows(self, family.options)
        self.close()
        yield from engine_check.once_closed()

    @cached_property
    def _family(self) -> Family:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(FamilyOptions)}
        return load_family(FamilyOptions(**values))


def split_into_chunks(samples: Sequence[Sample]) -> list[dict[int, Sample]]:
    """Split a call into one or more chunks, each of which maps an index in the call to its sample.

    Samples with the same prompt stay in one chunk, so that the engine computes their prompt once.
    """
    if len(samples) <= _CHUNK_SAMPLES:
        return [dict(enumerate(samples))]
    groups: dict[str, dict[int, Sample]] = {}
    for index, sample in enumerate(samples):
        groups.setdefault(sample.question, {})[index] = sample

    chunks: list[dict[int, Sample]] = [{}]
    for group in groups.values():
        if len(chunks[-1]) >= _CHUNK_SAMPLES:
            chunks.append({})
        chunks[-1].update(group)
    return chunks


def encode_chunk(family: Family, samples: Mapping[int, Sample]) -> EncodedChunk:
    """Tokenise the samples. A sample that cannot be tokenised gets a failed score instead.

    Raising would fail the other samples too, and this rank would not reach an engine that ranks share.
    """
    texts = []
    if len(samples) >= _MIN_SAMPLES_TO_PRETOKENIZE and family.tokenizer.has_template:
        for sample in samples.values():
            with suppress(Exception):  # The loop below meets the same error and reports it.
                texts.append(chat_text(family.tokenizer, sample))

    encoded: EncodedChunk = {}
    with family.tokenizer.pretokenized(texts):
        for index, sample in samples.items():
            try:
                encoded[index] = family.encode(sample)
            except FatalError:
                raise
            except Exception as error:
                encoded[index] = Score.failed(error)
    return encoded
