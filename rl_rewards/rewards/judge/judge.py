"""A language model's verdict as a reward, read from its logprobs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, field, fields, replace
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, JsonValue, NonNegativeFloat, NonNegativeInt, PositiveInt

from rl_rewards.core.check import Check
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import InputFile, settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import RewardError, UsageError
from rl_rewards.models.checkpoint import Checkpoint
from rl_rewards.models.engine_reward import LOADING, EngineReward, ModelName
from rl_rewards.models.engines.base import EngineOptions
from rl_rewards.models.families.base import length_limit
from rl_rewards.models.network import LanguageModel
from rl_rewards.rewards.http_reward import HttpSettings
from rl_rewards.rewards.judge.case import Case
from rl_rewards.rewards.judge.check import local_rows, remote_rows
from rl_rewards.rewards.judge.endpoint import Endpoint
from rl_rewards.rewards.judge.grading import Grading, values_for
from rl_rewards.rewards.judge.labels import Labels, label_names
from rl_rewards.rewards.judge.local import JudgeTokens, LocalJudge
from rl_rewards.rewards.judge.prompt import Prompt, View, read_template
from rl_rewards.rewards.judge.remote import RemoteJudge, base_url
from rl_rewards.rewards.judge.replies import USAGE
from rl_rewards.rewards.judge.scoring import Scoring
from rl_rewards.rewards.judge.tasks import Task, task_in
from rl_rewards.rewards.judge.verdicts import ByLogprobs, ByText
from rl_rewards.rewards.text_only import refuse_images
from rl_rewards.runtime.http.urls import parse_urls
from rl_rewards.runtime.loop import in_thread

_LOCAL_ONLY = [option.name for option in fields(EngineOptions)]
_REMOTE_ONLY = ("extra_body", "verdict", "images")


@settings
class Judge(HttpSettings, EngineReward):
    """Asks a language model to grade the reply. By default the score is the chance that the reply is right.

    It is for answers that no rule can check. The model answers with one of the `labels`, and the score is
    their values weighted by their probabilities. It compares the reply with the sample's reference, and
    skips a sample that has none, unless you give it a `rubric` or a `template`.

    Args:
        model: The name that the server knows or, without `url`, a Hub name or a folder to load here.
        url: An OpenAI-compatible server, ending in "/v1", or a list of replicas.
        template: Your own prompt. It has `{response}` or `{transcript}`, and may have `{question}`,
            `{conversation}`, `{reference}` and `{info.COLUMN}`.
        labels: Each verdict that the model may give, and its value.
        mode: "soft" weights the labels' values by probability. "hard" gives the likeliest label's value.
        retry_seconds: How long to wait out a server's outage. None waits for ever.
        template_file: A file that holds the template.
        rubric: Criteria to grade by, in place of a reference.
        system: The judge's system message.
        response: What fills `{response}`. "final": the last turn without its thinking. "last_line": the
            last line of that. "full": all that the policy wrote.
        max_response_chars: A longer response loses its middle.
        reasoning_tokens: How many tokens the judge may write before its verdict.
        calibration: `{"scale": a, "bias": b}` turns the log-odds z of the best label over the worst into
            a * z + b. `rl-rewards audit` fits the two from labelled rows.
        min_label_probability: The sample fails if all the labels together have less than this.
        extra_body: Fields to add to each request. None as a value removes that field.
        verdict: "text" reads the verdict from what the judge writes, for a server that gives no logprobs.
        images: False judges the text alone. Otherwise a server is sent the sample's images, and a sample
            fails if they cannot be read or shown. A local judge reads only text, and refuses them.

    With `url` it also takes `timeout`, `max_in_flight`, `requests_per_second` and `api_key_env`, as
    `RemoteReward` does, and the key is read from OPENAI_API_KEY. Without, it takes `engine`, `dtype`,
    `device`, `colocate`, `revision`, `trust_remote_code`, `max_length`, `device_map`,
    `tensor_parallel_size`, `batch_tokens`, `cache_bytes` and `engine_args`, as `RewardModel` does.

    Example:
        >>> from rl_rewards import Judge, Sample
        >>> judge = Judge("Qwen/Qwen2.5-7B-Instruct", url="http://127.0.0.1:8000/v1")
        >>> sample = Sample("What is the capital of France?", "C'est Paris.", reference="Paris")
        >>> (score,) = judge.score([sample])  # doctest: +SKIP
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
    verdict: Literal["logprobs", "text"] = "logprobs"
    images: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.url is not None:
            parse_urls(self.url)
            for name in filter(self._is_set, _LOCAL_ONLY):
                raise UsageError(f"Judge: {name} is for a judge that runs here. Leave out either it or url")
        for name in filter(self._is_set, _REMOTE_ONLY):
            if self.url is None and getattr(self, name):
                raise UsageError(f"Judge: {name} is for a judge behind a server, so it needs url")
        if self.calibration and self.verdict == "text":
            raise UsageError('Judge: calibration works on probabilities, which verdict="text" does not give')
        if (self.calibration or {}).get("scale", 1) <= 0:
            raise UsageError("Judge: the calibration's scale must be above 0, or wrong answers would win")
        self._labels = Labels(self.labels)
        self._task = self._own_task()
        self._gradings: dict[Task, Grading] = {}
        self._needs = replace(self._task, template=self._grading_for(self._task).short.template).traits()

    def _own_task(self) -> Task:
        """A file is read now, so that its text travels with a pickle."""
        given = [name for name in ("template", "template_file", "rubric") if getattr(self, name) is not None]
        if len(given) > 1:
            raise UsageError(f"Judge takes only one of {' and '.join(given)}")
        if self.rubric is not None and not self.rubric.strip():
            raise UsageError("Judge: the rubric is empty")
        task = Task("response", read_template(self.template_file) if self.template_file else self.template)
        task.check("Judge")
        return task

    def _grading_for(self, task: Task) -> Grading:
        if task not in self._gradings:
            self._gradings[task] = self._grading(task)
        return self._gradings[task]

    def _grading(self, task: Task) -> Grading:
        values = values_for(task, self._labels.values)
        labels = Labels(values) if task.kind == "pair" else self._labels
        calibration: dict[Any, float] = {} if task.kind == "pair" else dict(self.calibration or {})
        scoring = Scoring(values, self.mode == "hard", self.min_label_probability, **calibration)
        built_in = task.built_in(self.rubric).ending_in_request(labels.ascending, self.reasoning_tokens > 0)
        short, whole = (
            Prompt(
                task.template or text,
                task,
                self.system,
                self.response,
                self.max_response_chars,
                not task.template,
            )
            for text in built_in
        )
        near_misses = short.parsed.near_misses()
        if near_misses:  # The task has checked its own template, so these are in the rubric.
            raise UsageError(f"Judge: in the rubric, {near_misses}")
        return Grading(task, labels, scoring, short, whole)

    @property
    def traits(self) -> Traits:
        return replace(
            self._needs,
            borrows_gpu=super().traits.borrows_gpu,
            per_caller=self.url is not None,  # each sample is a request of its own, and may take long
            counters=self._usage,
        )

    @cached_property
    def _usage(self) -> Counter[str]:
        return Counter(dict.fromkeys(USAGE, 0))

    @cached_property
    def _backend(self) -> LocalJudge | RemoteJudge:
        raise RewardError(f"'{self.__name__}' was closed during the call")  # else `setup` has set it

    def setup(self) -> None:
        self._backend = self._start_local() if self.url is None else self._start_remote(self.url)

    def teardown(self) -> None:
        if isinstance(backend := vars(self).pop("_backend", None), RemoteJudge):
            backend.close()
        super().teardown()

    def self_check(self) -> Iterator[Check]:
        self.start()
        return local_rows(self, self._engine_thread) if self.url is None else remote_rows(self)

    def _start_local(self) -> LocalJudge:
        checkpoint = Checkpoint(self.model, revision=self.revision, trust_remote_code=self.trust_remote_code)
        with LOADING:
            limit = length_limit(checkpoint.config, self.max_length)
            tokens = JudgeTokens(checkpoint, limit, self.reasoning_tokens)
            tokens.check(self._gradings[self._task].short, self._labels)
        self._start_engine(lambda: LanguageModel(checkpoint), limit)
        return LocalJudge(tokens, self._engine_thread, self._usage)

    def _start_remote(self, url: str | Sequence[str]) -> RemoteJudge:
        client = self._connect([*map(base_url, parse_urls(url))], self.retry_seconds, "OPENAI_API_KEY")
        endpoint = Endpoint(client, self.model, self.extra_body or {}, self._usage)
        reader = (ByText if self.verdict == "text" else ByLogprobs)(endpoint, self.reasoning_tokens)
        return RemoteJudge(client, self.model, reader)

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        jobs = await in_thread(self._cases, samples)
        asked = {case.key: case for _, case, known in jobs if known is None}
        readings = dict(zip(asked, await self._backend.read([*asked.values()]), strict=True))
        return await in_thread(
            lambda: [known or grading.score(readings[case.key]) for grading, case, known in jobs]
        )

    def _cases(self, samples: Sequence[Sample]) -> list[tuple[Grading, Case, Score | None]]:
        """Each with its score, if that is known without asking."""
        if self.url is None and self.images is not False:
            refuse_images(self.__name__, samples)
        jobs = []
        for sample in samples:
            grading = self._grading_for(task_in(sample.info) or self._task)
            if problem := grading.short.parsed.named_column(sample.info):
                raise UsageError(f"'{self.__name__}': {problem}")
            case = grading.case(sample, with_images=self.url is not None and self.images is not False)
            jobs.append((grading, case, grading.without_asking(case)))
        return jobs
