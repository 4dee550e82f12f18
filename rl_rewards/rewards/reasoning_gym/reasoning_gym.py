"""`ReasoningGym`: 1.0 if the reply's answer is right by reasoning-gym's scorer for the row's task."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from rl_rewards.core.audit_plan import AuditPlan
from rl_rewards.core.check import Check
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.rewards.code.isolation import Isolation
from rl_rewards.rewards.code.sandbox import choose_isolation
from rl_rewards.rewards.reasoning_gym import tasks
from rl_rewards.rewards.reasoning_gym.answers import find_answer, without_trailing_spaces
from rl_rewards.rewards.reasoning_gym.audit import audit_plan
from rl_rewards.rewards.reasoning_gym.inside.scoring import BadRow
from rl_rewards.rewards.reasoning_gym.rows import METADATA_COLUMNS, Row, bad_row_error, read_row
from rl_rewards.rewards.reasoning_gym.sandbox import MAX_MEMORY_BYTES, ScorerSandbox
from rl_rewards.runtime.loop import in_thread, together
from rl_rewards.runtime.process import finalize
from rl_rewards.runtime.workers import WorkerPool, share_of_cores

MAX_ANSWER_CHARACTERS = 100_000  # An answer may be this much longer than the row's own.
MAX_DEFAULT_WORKERS = 8
_ROWS_A_JOB = 16  # Handing a job to a worker costs more than scoring most rows does.

_RIGHT = Score(1.0, reason="right")
_WRONG = Score(0.0, reason="wrong")
_NO_ANSWER = Score(0.0, reason="no answer")
_TOO_LONG = Score(0.0, reason=f"the answer is over {MAX_ANSWER_CHARACTERS:,} characters too long")
_SKIPPED = Score(None, "skipped", "no reasoning-gym task")


@dataclass
class _Pending:
    """A row that its scorer must see, with the positions of the samples that gave each distinct answer."""

    row: Row
    first_sample: Sample
    positions: dict[str, list[int]] = field(default_factory=dict)


@settings
class ReasoningGym(Reward):
    """Scores a reply to one of reasoning-gym's puzzles: 1.0 if its answer is right, else 0.0.

    A row is as the library makes it: the reference is its `answer`, and its `metadata` names the task. The
    verdict is that of the task's own scorer, but a wrong answer gets neither consolation nor partial credit.
    A right answer that the scorer marks down, such as a longer solution to the Tower of Hanoi, keeps its
    mark. A row whose metadata is null is skipped. It needs Linux and the `reasoning-gym` extra.

    Args:
        timeout: CPU seconds for scoring one answer. An answer that needs more scores 0.
        sandbox: How the scorers are isolated, as for `Code`. "auto" tries "bubblewrap" and then "landlock".
            With "none" they run with your own rights.
        workers: How many scorers run at once. The default is this rank's share of the cores, up to 8.

    Example:
        >>> from rl_rewards import ReasoningGym, Sample
        >>> row = {"metadata": {"source_dataset": "chain_sum"}}
        >>> replies = ["<answer>42.0</answer>", "<answer>142</answer>"]
        >>> with ReasoningGym() as reward:
        ...     scores = reward.score([Sample("40 + 2 =", reply, "42", info=row) for reply in replies])
        >>> [(score.value, score.reason) for score in scores]
        [(1.0, 'right'), (0.0, 'wrong, though reasoning-gym gives it 0.67')]
    """

    scope = "sample"

    _: KW_ONLY
    timeout: Annotated[float, Field(gt=0, le=3600)] = 5
    sandbox: Literal["auto", "bubblewrap", "landlock", "none"] = "auto"
    workers: PositiveInt | None = None

    @property
    def traits(self) -> Traits:
        return Traits(
            needs_reference=True,
            instead_of_reference=METADATA_COLUMNS,
            row_columns=METADATA_COLUMNS,
            parts=(),
            audit=self._audit_plan,
            per_caller=True,
        )

    def setup(self) -> None:
        _ = self._pool  # Reading it builds it now, so that an error shows at the start.

    def teardown(self) -> None:
        for name in ("_library", "_isolation"):
            vars(self).pop(name, None)
        pool = vars(self).pop("_pool", None)
        if pool:
            pool.close()

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        scores, pending = await in_thread(self._score_without_scorers, samples)
        job_count = min(len(pending), max(self._worker_count, len(pending) // _ROWS_A_JOB))
        jobs = [pending[first::job_count] for first in range(job_count)]
        for scored in await together(self._pool.run(partial(_score_in_sandbox, job)) for job in jobs):
            scores |= scored
        return [scores[position] for position in range(len(samples))]

    def _score_without_scorers(self, samples: Sequence[Sample]) -> tuple[dict[int, Score], list[_Pending]]:
        """Return the scores that need no scorer, by position, and the rows that are left for the sandbox."""
        scores = {}
        pending: dict[Row, _Pending] = {}
        for position, sample in enumerate(samples):
            row = read_row(sample, self._library)
            if row is None:
                scores[position] = _SKIPPED
                continue
            if not row.task.is_exact and row not in pending:
                pending[row] = _Pending(row, sample)  # A broken row is an error even if no reply answers it.

            answer = find_answer(sample.final_text)
            if row.gold is not None and answer == without_trailing_spaces(row.gold):
                answer = row.gold
            if answer is None:
                scores[position] = _NO_ANSWER
            elif row.task.is_exact:
                scores[position] = _RIGHT if answer == row.gold else _WRONG
            elif len(answer) > len(row.gold or "") + MAX_ANSWER_CHARACTERS:
                scores[position] = _TOO_LONG
            else:
                pending[row].positions.setdefault(answer, []).append(position)
        return scores, list(pending.values())

    def self_check(self) -> Iterator[Check]:
        isolated = self._isolation != "none"
        found = f"{self._isolation} and seccomp" if isolated else "none: scorers run with your rights"
        yield Check("isolation", found, figures={"workers": self._worker_count})

        reviewed = tasks.reviewed_tasks().values()
        changed = [
            task.name for task in reviewed if tasks.source_digest(self._library, task.module) != task.digest
        ]
        refused = ", ".join([*tasks.UNTRUSTED, *changed])
        yield Check("tasks", f"{len(reviewed) - len(changed)} trusted; refused: {refused}")
        if "countdown" in changed:
            return
        info: dict[str, Any] = {"metadata": {"source_dataset": "countdown", "numbers": [6, 7], "target": 42}}
        replies = ("7*6", "6+7", "0x2a # 6 7")
        right, wrong, cheat = self.score(Sample("Make 42.", reply, "6*7", info=info) for reply in replies)
        found = f"a right answer: {right.reason}; a wrong one scores {wrong.value}"
        yield Check("verdicts", found, right.value == 1 and wrong.value == 0)
        yield Check("Python as an answer", f"scores {cheat.value}", cheat.value == 0)

    def _audit_plan(self, sample: Sample) -> AuditPlan | None:
        row = read_row(sample, self._library)
        return audit_plan(row) if row else None

    @cached_property
    def _worker_count(self) -> int:
        return self.workers or min(share_of_cores(), MAX_DEFAULT_WORKERS)

    @cached_property
    def _library(self) -> Path:
        return tasks.library_folder()

    @cached_property
    def _isolation(self) -> Isolation:
        return choose_isolation(self.sandbox, MAX_MEMORY_BYTES, "ReasoningGym")

    @cached_property
    def _pool(self) -> WorkerPool[ScorerSandbox]:
        library = self._library  # A missing extra is reported before a missing sandbox.
        pool = WorkerPool(partial(ScorerSandbox, self._isolation, library, self.timeout), self._worker_count)
        finalize(self, WorkerPool.stop, pool)
        return pool


def _score_in_sandbox(job: Sequence[_Pending], sandbox: ScorerSandbox) -> dict[int, Score]:
    scores: dict[int, Score] = {}
    for pending in job:
        try:
            verdicts = sandbox.score(pending.row, list(pending.positions))
        except BadRow as error:
            raise bad_row_error(pending.first_sample, str(error)) from None
        for positions, verdict in zip(pending.positions.values(), verdicts, strict=True):
            scores |= dict.fromkeys(positions, verdict)
    return scores
