"""A language model's verdict as a reward, read from its logprobs."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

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
from rl_rewards.models.network import LanguageModel, Tokens
from rl_rewards.models.tokenizer import Tokenizer, tokenizer_of
from rl_rewards.rewards.http_reward import HttpSettings
from rl_rewards.rewards.judge import transcripts
from rl_rewards.rewards.judge.endpoint import USAGE_KEYS, ChatEndpoint
from rl_rewards.rewards.judge.images import ImageIndex
from rl_rewards.rewards.judge.labels import Labels, Verdict, VerdictScorer
from rl_rewards.rewards.judge.local import LocalJudge
from rl_rewards.rewards.judge.prompts import Prompt, PromptFormat, ResponseView, compared_replies
from rl_rewards.rewards.judge.refusals import REFUSED, Outcome, RefusedReply
from rl_rewards.rewards.judge.remote import LogprobReader, RemoteJudge, TextReader, base_url
from rl_rewards.rewards.judge.templates import Task, Template, attached_task, built_in_template, read_template
from rl_rewards.rewards.judge.tokenizer import JudgeTokenizer
from rl_rewards.rewards.remote.check import ask_each_replica
from rl_rewards.runtime.http.urls import parse_urls
from rl_rewards.runtime.loop import in_thread

_LOCAL_ONLY_SETTINGS = [option.name for option in fields(EngineOptions)]
_REMOTE_ONLY_SETTINGS = ("extra_body", "verdict")
_PAIR_LABELS = {"A": 1.0, "B": 0.0}
# Example: "P(yes) = 0.6", as a score's reason gives a label's probability.
_PROBABILITY_IN_REASON = re.compile(r"P\(.*?\) = ([\d.e-]+)")


def _booleans_as_words(labels: Any) -> Any:
    """Return the labels with True and False as "yes" and "no", which most YAML loaders read as booleans."""
    if not isinstance(labels, Mapping):
        return labels
    words = {True: "yes", False: "no"}
    return {words[label] if isinstance(label, bool) else label: value for label, value in labels.items()}


@settings
class Judge(HttpSettings, EngineReward):
    """Asks a language model to grade the reply. By default the score is the chance that the reply is right.

    It is for answers that no rule can check. The model answers with one of the `labels`, and the score is
    their values weighted by their probabilities. It compares the reply with the sample's reference, and
    skips a sample that has none, unless you give it a `rubric` or a `template`.

    With `url`, the model is behind a server. Without, it is local, and needs the `models` extra.

    Args:
        model: The name that the server knows or, without `url`, a Hub name or a folder to load here.
        url: An OpenAI-compatible server, ending in "/v1", or a list of replicas.
        template: Your own prompt. It has `{response}` or `{transcript}`, and may have `{question}`,
            `{conversation}`, `{reference}` and `{info.COLUMN}`.
        labels: Each verdict that the model may give, and its value. In YAML, quote "true" and "false", or
            they are read as "yes" and "no".
        mode: "soft" weights the labels' values by probability. "hard" gives the likeliest label's value,
            and the lower one on a tie.
        retry_seconds: How long to wait out a server's outage. None waits for ever.
        template_file: A file that holds the template.
        rubric: Criteria to grade by, in place of a reference.
        system: The judge's system message. It has no fields.
        response: What fills `{response}`. "final" is the last turn without its thinking, and "last_line" is
            the last line of that. "full" is all that the policy wrote, and shows the thinking in
            `{transcript}` too.
        max_response_chars: A longer response loses its middle.
        reasoning_tokens: How many tokens the judge may write before its verdict.
        calibration: `{"scale": a, "bias": b}` turns the log-odds z of the best label over the worst into
            `a * z + b`. `rl-rewards audit` fits the two from labelled rows.
        min_label_probability: The sample fails if all the labels together have less than this.
        extra_body: Fields to add to each request, such as `{"top_logprobs": 5}`. None as a value removes
            that field. `max_tokens` here can raise the judge's limit, but not lower it.
        verdict: "text" reads the verdict from what the judge writes, for a server that gives no logprobs.
        images: False judges the text alone. Otherwise the judge is shown the sample's pictures. True also
            checks at the start that a local model's processor takes pictures.
        timeout: Seconds for one try of one request to the server.
        max_in_flight: The most requests at once from this process, over all replicas.
        requests_per_second: The most requests a second from this process, retries included.
        api_key_env: The environment variable that holds the server's key. By default it is
            `OPENAI_API_KEY`, and "" sends no key.
        engine: What runs a local judge: "transformers", or "vllm" in a process of its own.
        dtype: A local judge's "float32", "bfloat16" or "float16". "auto" is the checkpoint's on a GPU, and
            float32 on a CPU.
        device: A local judge's "cpu", "cuda" or one GPU, such as "cuda:1". "auto" is this rank's GPU, or
            else the CPU.
        colocate: Keep a local judge's weights in host memory, and borrow the trainer's GPU only to score.
        revision: A branch, tag or commit of a local `model` on the Hub.
        trust_remote_code: Allow a local checkpoint's or its tokenizer's own code to run.
        max_length: The most tokens in a local judge's prompt and reply together, pictures included. By
            default it is the model's context.
        device_map: For "transformers", how to spread the model over several GPUs, such as "auto".
        tensor_parallel_size: For "vllm", how many GPUs to split the model over.
        batch_tokens: The most tokens in one forward pass of a local judge. Lower it to save memory.
        cache_bytes: The size of the cache in which a local judge keeps prompts and pictures between calls,
            such as "4GiB".
        engine_args: Further arguments for `from_pretrained`, or for vLLM.

    Example:
        >>> from rl_rewards import Judge, Sample
        >>> judge = Judge("Qwen/Qwen2.5-7B-Instruct", url="http://127.0.0.1:8000/v1")
        >>> sample = Sample("What is the capital of France?", "C'est Paris.", reference="Paris")
        >>> (score,) = judge.score([sample])  # doctest: +SKIP
    """

    model: ModelName
    url: str | Sequence[str] | None = None
    template: str | None = None
    labels: Annotated[Mapping[str, float], BeforeValidator(_booleans_as_words)] = field(
        default_factory=lambda: {"yes": 1, "no": 0}
    )
    mode: Literal["soft", "hard"] = "soft"
    retry_seconds: NonNegativeFloat | None = 600
    _: KW_ONLY
    template_file: InputFile | None = None
    rubric: str | None = None
    system: str | None = None
    response: ResponseView = "final"
    max_response_chars: PositiveInt = 100_000
    reasoning_tokens: NonNegativeInt = 0
    calibration: Mapping[Literal["scale", "bias"], float] | None = None
    min_label_probability: Annotated[float, Field(ge=0, le=1)] = 0.05
    extra_body: Mapping[str, JsonValue] | None = None
    verdict: Literal["logprobs", "text"] = "logprobs"
    images: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_settings()
        self._labels = Labels(self.labels)
        # A file is read now, so that a pickle has its text.
        template = read_template(self.template_file) if self.template_file else self.template
        self._task = Task("response", template)
        self._task.check("Judge")
        self._graders: dict[Task, Grader] = {}
        self._template_traits = self._grader_for(self._task).single_turn.template.traits()

    def _check_settings(self) -> None:
        if self.url is None:
            for name in _REMOTE_ONLY_SETTINGS:
                if self._is_set(name) and getattr(self, name):
                    raise UsageError(f"Judge: {name} is for a judge behind a server, so it needs url")
        else:
            parse_urls(self.url)
            for name in _LOCAL_ONLY_SETTINGS:
                if self._is_set(name):
                    raise UsageError(
                        f"Judge: {name} is for a judge that runs here. Leave out either it or url"
                    )
        if self.calibration and self.verdict == "text":
            raise UsageError('Judge: calibration works on probabilities, which verdict="text" does not give')
        if self.calibration and self.calibration.get("scale", 1) <= 0:
            raise UsageError("Judge: the calibration's scale must be above 0, or wrong answers would win")
        given = [name for name in ("template", "template_file", "rubric") if getattr(self, name) is not None]
        if len(given) > 1:
            raise UsageError(f"Judge takes only one of {' and '.join(given)}")
        if self.rubric is not None and not self.rubric.strip():
            raise UsageError("Judge: the rubric is empty")

    @property
    def traits(self) -> Traits:
        return replace(
            self._template_traits,
            borrows_gpu=super().traits.borrows_gpu,
            per_caller=self.url is not None,  # Each sample is a request of its own, and may take long.
            counters=self._usage,
        )

    @cached_property
    def _usage(self) -> Counter[str]:
        return Counter(dict.fromkeys(USAGE_KEYS, 0))

    @cached_property
    def _backend(self) -> LocalJudge | RemoteJudge:
        # `setup` assigns this attribute, so the body runs only after `teardown` has removed it.
        raise RewardError(f"'{self.__name__}' was closed during the call")

    def setup(self) -> None:
        self._backend = self._start_local() if self.url is None else self._start_remote(self.url)

    def _start_local(self) -> LocalJudge:
        checkpoint = self._checkpoint()
        with LOADING:
            max_length = length_limit(checkpoint.config, self.max_length)
            tokenizer = JudgeTokenizer(checkpoint, max_length, self.reasoning_tokens, self.images)
            tokenizer.check_fits(self._grader_for(self._task).single_turn, self._labels)
        network = LanguageModel(checkpoint, sees=tokenizer.why_blind is None)
        self._start_engine(lambda: network, max_length)
        return LocalJudge(tokenizer, self._engine_thread, self._usage, self.min_label_probability)

    def _start_remote(self, url: str | Sequence[str]) -> RemoteJudge:
        urls = [base_url(replica) for replica in parse_urls(url)]
        client = self._connect(urls, self.retry_seconds, "OPENAI_API_KEY")
        endpoint = ChatEndpoint(client, self.model, self.extra_body or {}, self._usage)
        if self.verdict == "text":
            return RemoteJudge(client, TextReader(endpoint, self.reasoning_tokens))
        needs_probabilities = self.mode == "soft" or bool(self.calibration)
        reader = LogprobReader(
            endpoint, self.reasoning_tokens, self.min_label_probability, needs_probabilities
        )
        return RemoteJudge(client, reader)

    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self.model, revision=self.revision, trust_remote_code=self.trust_remote_code)

    def teardown(self) -> None:
        backend = vars(self).pop("_backend", None)
        if isinstance(backend, RemoteJudge):
            backend.close()
        super().teardown()

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        questions = await in_thread(self._questions, samples)
        if any(question.prompt.images for question in questions):
            self._check_sees()
        # Equal prompts are sent once.
        prompts = {prompt.key: prompt for _, prompt, known_score in questions if known_score is None}
        verdicts = await self._backend.verdicts(list(prompts.values()))
        return await in_thread(_scores, questions, dict(zip(prompts, verdicts, strict=True)))

    def _check_sees(self) -> None:
        if isinstance(self._backend, LocalJudge) and self._backend.why_blind:
            raise UsageError(
                f"'{self.__name__}' reads only text, because {self._backend.why_blind}. It would score these "
                "samples without seeing their images. Use a vision-language model. If the text is enough, as "
                "when a reference says what the pictures show, set images=False."
            )

    def _questions(self, samples: Sequence[Sample]) -> list["_Question"]:
        image_index = None if self.images is False else ImageIndex()
        questions = []
        for sample in samples:
            grader = self._grader_for(attached_task(sample) or self._task)
            problem = grader.single_turn.describe_bare_column(sample.info)
            if problem:
                raise UsageError(f"'{self.__name__}': {problem}")
            prompt = grader.prompt(sample, image_index)
            questions.append(_Question(grader, prompt, grader.score_without_asking(prompt)))
        return questions

    def _grader_for(self, task: Task) -> "Grader":
        """Return the prompts and the scoring with which this judge does a task. They are made once."""
        if task in self._graders:
            return self._graders[task]

        labels = Labels(_PAIR_LABELS) if task.kind == "pair" else self._labels
        values = labels.values
        if task.kind == "criterion":  # `Rubric` needs a chance, so the judge's scale is mapped to 0 to 1.
            low, high = min(values.values()), max(values.values())
            values = {label: (value - low) / (high - low) for label, value in values.items()}
        scorer = VerdictScorer(values, self.mode == "hard", self.min_label_probability)
        if self.calibration and task.kind != "pair":
            scorer = replace(
                scorer, scale=self.calibration.get("scale", 1), bias=self.calibration.get("bias", 0)
            )

        single_turn = self._prompt_format(task, labels, multi_turn=False)
        multi_turn = self._prompt_format(task, labels, multi_turn=True)
        near_misses = single_turn.template.describe_near_misses()
        if near_misses:  # The task has checked its own template, so these are in the rubric.
            raise UsageError(f"Judge: in the rubric, {near_misses}")
        self._graders[task] = Grader(task, labels, scorer, single_turn, multi_turn)
        return self._graders[task]

    def _prompt_format(self, task: Task, labels: Labels, multi_turn: bool) -> PromptFormat:
        text = task.template or built_in_template(
            task.kind,
            self.rubric,
            labels.ascending,
            reasons_first=self.reasoning_tokens > 0,
            multi_turn=multi_turn,
        )
        system = None if self.system is None else Template(self.system, task.kind, is_system=True)
        if system and system.describe_near_misses():
            raise UsageError(f"Judge: in system, {system.describe_near_misses()}")
        return PromptFormat(
            Template(text, task.kind),
            is_built_in=not task.template,
            system=system,
            view=self.response,
            max_response_chars=self.max_response_chars,
        )

    def self_check(self) -> Iterator[Check]:
        self.start()
        info = dict.fromkeys(self.traits.row_columns, "none")
        samples = [Sample("What is 2 + 2?", f"The answer is {answer}.", "4", info=info) for answer in (4, 5)]
        return self._check_local(samples) if self.url is None else self._check_remote(samples)

    def _check_remote(self, samples: Sequence[Sample]) -> Iterator[Check]:
        for reachable, scores in ask_each_replica(self, samples):
            yield reachable
            if reachable.passed:
                yield _check_labels(scores)

    def _check_local(self, samples: Sequence[Sample]) -> Iterator[Check]:
        from rl_rewards.models.check import EngineCheck

        tokenizer = Tokenizer(tokenizer_of(self._checkpoint()))
        max_tokens = self._engine_thread.options.max_length - 1

        def encode(sample: Sample) -> Tokens:
            ids = tokenizer.encode(f"{sample.question} {sample.text}", add_bos=True)
            return Tokens.read_at_end(ids[:max_tokens])

        label_ids = [tokenizer.encode(label)[0] for label in self.labels]
        engine_check = EngineCheck(self._engine_thread, "judge", encode, label_ids)
        yield from engine_check.while_loaded()
        try:
            scores = self.score(samples)
        except UsageError as error:
            scores = [Score.failed(error)]
        yield _check_labels(scores)
        self.close()
        yield from engine_check.once_closed()


@dataclass(frozen=True)
class Grader:
    """How one judge does one task: what it is shown, and what its verdicts are worth."""

    task: Task
    labels: Labels
    scorer: VerdictScorer
    single_turn: PromptFormat  # This is for one question and one reply.
    multi_turn: PromptFormat

    def prompt(self, sample: Sample, image_index: ImageIndex | None) -> Prompt:
        has_one_template = self.single_turn.template.text == self.multi_turn.template.text
        if has_one_template or self._is_single_turn(sample):
            return Prompt(self.single_turn, self.labels, sample, image_index)
        return Prompt(self.multi_turn, self.labels, sample, image_index)

    def score_without_asking(self, prompt: Prompt) -> Score | None:
        """Return the score of a prompt that needs no verdict, or else None."""
        if "reference" in prompt.blank_fields:
            return Score(None, "skipped", "no reference")
        if self.task.kind == "pair":
            is_first_empty = "response_a" in prompt.blank_fields
            is_second_empty = "response_b" in prompt.blank_fields
            if is_first_empty != is_second_empty:
                return Score(0 if is_first_empty else 1, "ok", "one response is empty")
            has_equal_texts = prompt.digests["response_a"] == prompt.digests["response_b"]
            if has_equal_texts and not prompt.replies_differ_in_images:
                return Score(0.5, "ok", "the responses are equal")
        elif prompt.has_empty_response:
            return Score(self._worst_value, "ok", "the response is empty")
        return None

    def score(self, outcome: Outcome) -> Score:
        if isinstance(outcome, Verdict):
            return self.scorer.score(outcome)
        if not isinstance(outcome, RefusedReply):
            return Score.failed(outcome)
        reason = f"{REFUSED}: {outcome.cause}"
        if self.task.kind != "pair":
            return Score(self._worst_value, "ok", reason)
        # The score is the first reply's chance of winning. Two refused replies tie.
        return Score(0.5 if len(outcome.positions) == 2 else outcome.positions[0], "ok", reason)

    @property
    def _worst_value(self) -> float:
        values = self.scorer.values.values()
        return max(values) if self.task.is_fault else min(values)

    def _is_single_turn(self, sample: Sample) -> bool:
        if transcripts.has_earlier_turns(sample):
            return False
        if self.task.kind != "response" and transcripts.has_system_message(sample):
            return False
        # Copies are read, so that the samples do not cache their parsed turns.
        replies = compared_replies(sample) if self.task.kind == "pair" else [replace(sample)]
        return all(map(transcripts.is_single_reply, replies))


class _Question(NamedTuple):
    grader: Grader
    prompt: Prompt
    known_score: Score | None  # This is set if the judge need not be asked.


def _scores(questions: Sequence[_Question], outcomes: Mapping[Any, Outcome]) -> list[Score]:
    """Return each question's score. `outcomes` is by the prompts' keys."""
    return [
        grader.score(outcomes[prompt.key]) if known_score is None else known_score
        for grader, prompt, known_score in questions
    ]


def _check_labels(scores: Sequence[Score]) -> Check:
    """Return the row of `rl-rewards check` on the labels, given a right answer's score and a wrong one's."""
    for score in scores:
        if score.status != "ok" or score.reason.startswith(REFUSED):
            return Check("labels", score.reason, False)
    right, wrong = scores
    values = f"a right answer scores {right.value:.2g} and a wrong one {wrong.value:.2g}"
    mass = min(sum(map(float, _PROBABILITY_IN_REASON.findall(score.reason))) for score in scores)
    if not mass:  # The verdicts are read from text.
        return Check("labels", values, True)
    return Check("labels", f"they have {mass:.1%} of the probability; {values}", True, figures={"mass": mass})
