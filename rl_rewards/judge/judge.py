"""A language model's verdict as a reward, read from its logprobs."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, field, fields, replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, JsonValue, NonNegativeFloat, NonNegativeInt, PositiveInt

from rl_rewards.core.notices import warn_of_images
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import InputFile, settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import RewardError, UsageError
from rl_rewards.http.settings import HttpSettings
from rl_rewards.http.urls import parse_urls
from rl_rewards.judge import templates
from rl_rewards.judge.labels import Labels, Reading, Scoring, label_names
from rl_rewards.judge.local import JudgeTokens, LocalJudge
from rl_rewards.judge.prompt import Case, Prompt, View, read_template
from rl_rewards.judge.remote import RemoteJudge, base_url
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.engine_reward import LOADING, Device, Dtype, EngineName, EngineReward, ModelName
from rl_rewards.models.engines.base import EngineOptions
from rl_rewards.models.families.base import length_limit
from rl_rewards.models.network import LanguageModel
from rl_rewards.runtime.loop import in_thread

_LOCAL_ONLY = [option.name for option in fields(EngineOptions)]


@settings
class Judge(HttpSettings, EngineReward):
    """The expected value of the label that a model gives, or with `mode="hard"` that of its likeliest label.

    With `url` the model is behind an OpenAI-compatible server; without, it runs here. With two labels,
    `parts["log_odds"]` holds the uncalibrated log-odds of the higher one.
    """

    model: ModelName
    url: str | Sequence[str] | None = None
    template: str | None = None
    labels: Annotated[Mapping[str, float], BeforeValidator(label_names)] = field(
        default_factory=lambda: {"yes": 1, "no": 0}
    )
    mode: Literal["soft", "hard"] = "soft"
    retry_seconds: NonNegativeFloat | None = 600
    _: KW_ONLY
    template_file: InputFile | None = None
    rubric: str | None = None
    system: str | None = None
    response: View = "final"
    max_response_chars: PositiveInt = 100_000
    reasoning_tokens: NonNegativeInt = 0
    calibration: Mapping[Literal["scale", "bias"], float] | None = None
    min_label_probability: Annotated[float, Field(ge=0, le=1)] = 0.05
    extra_body: Mapping[str, JsonValue] | None = None
    engine: EngineName = "transformers"
    dtype: Dtype = "auto"
    device: Device = "auto"
    colocate: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.url is not None:
            parse_urls(self.url)
            for name in filter(self._is_set, _LOCAL_ONLY):
                raise UsageError(f"Judge: {name} is for a judge that runs here. Leave out either it or url")
        elif self.extra_body:
            raise UsageError("Judge: extra_body is sent to a server, so it needs url")
        calibration: dict[Any, float] = dict(self.calibration or {})
        if calibration.get("scale", 1) <= 0:
            raise UsageError("Judge: the calibration's scale must be above 0, or wrong answers would win")
        labels = Labels(self.labels)
        self._scoring = Scoring(labels.values, self.mode == "hard", self.min_label_probability, **calibration)
        own = self._own_template()
        template = own or templates.built_in(self.rubric, labels.ascending, self.reasoning_tokens > 0)
        self._prompt = Prompt(template, self.system, self.response, self.max_response_chars, built_in=not own)

    def _own_template(self) -> str | None:
        """A file is read now, so that its text travels with a pickle."""
        given = [name for name in ("template", "template_file", "rubric") if getattr(self, name) is not None]
        if len(given) > 1:
            raise UsageError(f"Judge takes only one of {' and '.join(given)}")
        if self.rubric is not None and not self.rubric.strip():
            raise UsageError("Judge: the rubric is empty")
        template = read_template(self.template_file) if self.template_file else self.template
        if template is not None and "{response}" not in template:
            raise UsageError(
                "Judge: the template has no {response}, so the judge would never see the completion. "
                "Give a file's path as template_file, and criteria alone as rubric."
            )
        return template

    @property
    def traits(self) -> Traits:
        uses = self._prompt.uses
        return replace(super().traits, needs_reference=uses("reference"), needs_prompt=uses("question"))

    @cached_property
    def _backend(self) -> LocalJudge | RemoteJudge:
        raise RewardError(f"'{self.__name__}' was closed during the call")  # else `setup` has set it

    def setup(self) -> None:
        self._backend = self._start_local() if self.url is None else self._start_remote(self.url)

    def teardown(self) -> None:
        if isinstance(backend := vars(self).pop("_backend", None), RemoteJudge):
            backend.close()
        super().teardown()

    def _start_local(self) -> LocalJudge:
        checkpoint = Checkpoint(self.model, revision=self.revision, trust_remote_code=self.trust_remote_code)
        with LOADING:
            limit = length_limit(checkpoint.config, self.max_length)
            tokens = JudgeTokens(checkpoint, limit, self._prompt, Labels(self.labels), self.reasoning_tokens)
        self._start_engine(lambda: LanguageModel(checkpoint), limit)
        return LocalJudge(tokens, self._host)

    def _start_remote(self, url: str | Sequence[str]) -> RemoteJudge:
        client = self._connect([*map(base_url, parse_urls(url))], self.retry_seconds, "OPENAI_API_KEY")
        labels, extra_body = Labels(self.labels), self.extra_body or {}
        return RemoteJudge(client, self.model, labels, self.reasoning_tokens, extra_body)

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        warn_of_images(self, samples)
        cases = await in_thread(lambda: [Case(self._prompt, sample) for sample in samples])
        asked = {case.key: case for case in cases if self._without_asking(case) is None}
        readings = dict(zip(asked, await self._backend.read([*asked.values()]), strict=True))
        return await in_thread(
            lambda: [self._without_asking(c) or self._score(readings[c.key]) for c in cases]
        )

    def _without_asking(self, case: Case) -> Score | None:
        if self._prompt.uses("reference") and "reference" in case.blank:
            return Score(None, "skipped", "no reference")
        if "response" in case.blank:
            return Score(min(self.labels.values()), "ok", "the response is empty")
        return None

    def _score(self, reading: Reading | RewardError) -> Score:
        return self._scoring.score(reading) if isinstance(reading, Reading) else Score.failed(reading)
