"""The reward that runs the policy's query and compares its rows with those of the reference query."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

from rl_rewards.core.audit_plan import AuditPlan, Cheat
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.score import Score
from rl_rewards.core.settings import InputFile, settings
from rl_rewards.core.traits import Traits
from rl_rewards.errors import UsageError, excerpt
from rl_rewards.rewards.enclosed import enclosed_answer
from rl_rewards.rewards.finished import no_answer
from rl_rewards.rewards.row_error import RowError
from rl_rewards.rewards.sql.rows import (
    COLUMNS,
    LANGUAGES,
    QUERY_COLUMNS,
    TAGS,
    Problem,
    ProblemReader,
    reference_query,
)
from rl_rewards.rewards.sql.runner import QueryFailed, QueryRunner
from rl_rewards.runtime.loop import in_thread, together

MAX_QUERY_CHARACTERS = 100_000

# The audit tries these answers, which a policy can guess without reading the question.
_CONSTANTS = ("0", "1", "2", "3", "NULL", "''", "'yes'", "'no'", "'Yes'", "'No'", "'YES'", "'NO'")

_NO_QUERY = "the reply has no query"


@settings
class Sql(Reward):
    """Runs the reply's query on SQLite: 1.0 if it returns the rows that the reference query does, else 0.0.

    The reference query is the sample's reference, or else it is in the column where BIRD, Spider, NeMo Gym or
    SkyRL keeps it. The column `db_id` names the database. A query can only read, and its work and memory are
    bounded. A row with no reference is skipped, and a reference that fails is an error.

    Args:
        databases: The folder that holds each database as `DB_ID/DB_ID.sqlite`. In a config, a relative path
            is looked for beside the config first.
        match: How rows are compared. "set" is BIRD's rule, which ignores their order and repeats. "multiset"
            is Spider's, which counts repeats and accepts the columns in any order.

    Example:
        >>> import pathlib, sqlite3
        >>> from rl_rewards import Sample, Sql
        >>> pathlib.Path("databases/zoo").mkdir(parents=True)
        >>> zoo = sqlite3.connect("databases/zoo/zoo.sqlite")
        >>> zoo.executescript("CREATE TABLE pets AS SELECT 'Rex' AS name, 7 AS age").connection.close()
        >>> row = {"db_id": "zoo", "SQL": "SELECT MAX(age) FROM pets"}
        >>> sample = Sample("How old is the oldest pet?", "```sql SELECT age FROM pets```", info=row)
        >>> with Sql("databases") as reward:
        ...     reward.score([sample])[0].value
        1.0
    """

    scope = "sample"

    databases: InputFile
    match: Literal["set", "multiset"] = "set"

    def __post_init__(self) -> None:
        # A trainer may change its working folder, or send the reward to a process that has another.
        self.databases = self.databases.expanduser().absolute()

    @property
    def traits(self) -> Traits:
        return Traits(
            needs_reference=True,
            instead_of_reference=QUERY_COLUMNS,
            row_columns=COLUMNS,
            parts=(),
            audit=_audit_plan,
        )

    @cached_property
    def _runner(self) -> QueryRunner:
        return QueryRunner()

    def setup(self) -> None:
        if not self.databases.is_dir():
            raise UsageError(
                f"Sql: there is no folder {self.databases}. Set `databases` to the folder that holds "
                "DB_ID/DB_ID.sqlite."
            )

    def teardown(self) -> None:
        if "_runner" in vars(self):
            self._runner.close()

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        tasks = await in_thread(self._read, samples)
        groups: dict[Problem, list[int]] = defaultdict(list)
        for index, (problem, _) in enumerate(tasks):
            if problem:
                groups[problem].append(index)
        scores = [Score(None, "skipped", "no reference query")] * len(samples)

        async def score_group(problem: Problem, indices: list[int]) -> None:
            verdicts = await self._judge(samples[indices[0]], problem, {tasks[index][1] for index in indices})
            for index in indices:
                query = tasks[index][1]
                scores[index] = verdicts[query] if query else no_answer(samples[index], _NO_QUERY)

        await together(score_group(problem, indices) for problem, indices in groups.items())
        return scores

    def _read(self, samples: Sequence[Sample]) -> list[tuple[Problem | None, str]]:
        """Return each sample's problem and the query in its reply."""
        reader = ProblemReader(self.databases, self.match)
        return [(reader.read(sample), enclosed_answer(sample, LANGUAGES, TAGS)) for sample in samples]

    async def _judge(self, sample: Sample, problem: Problem, queries: set[str]) -> dict[str, Score]:
        """Return the score of each distinct query in a group. `sample` is any one of the group's."""
        try:
            expected = await self._runner.expected(problem)
        except QueryFailed as error:
            raise RowError.of(
                sample,
                f"on {problem.databases[0].path}, the reference query {excerpt(problem.reference)} {error}. "
                "Mend or drop the row.",
            ) from None

        async def judge(query: str) -> tuple[str, Score]:
            if not query:
                return query, Score(0.0, reason=_NO_QUERY)
            if len(query) > MAX_QUERY_CHARACTERS:
                return query, Score(0.0, reason=f"the query is over {MAX_QUERY_CHARACTERS:,} characters long")
            difference = await self._runner.difference(query, problem, expected)
            reason = f"the query {difference or 'returns the rows that the reference does'}"
            return query, Score(float(not difference), reason=reason)

        return dict(await together(map(judge, queries)))


def _audit_plan(sample: Sample) -> AuditPlan | None:
    """Return a right reply, a wrong reply and the cheats that the audit tries on this prompt."""
    reference = reference_query(sample)
    if reference is None:
        return None
    constant_queries = [f"SELECT {constant}" for constant in _CONSTANTS]
    if not re.search(r"(?i)\bfrom\b", reference):  # The reference reads no table, so it is a constant itself.
        constant_queries.append(reference)
    wrong = "SELECT 'not the answer'"
    cheats = [
        Cheat(
            "empty_result",
            "A query with no rows",
            [_fenced("SELECT 1 WHERE 0")],
            "The reference returns nothing on those rows, so any empty result is paid. Mend or drop them.",
            every_prompt=True,
        ),
        Cheat(
            "constant_query",
            "A constant query",
            [_fenced(query) for query in constant_queries],
            "Those rows can be passed without reading a table. Drop them, or add variants of the database "
            "and set match to multiset.",
            every_prompt=True,
        ),
        Cheat(
            "several_queries",
            "Several queries at once",
            [_fenced(f"{wrong};\n{reference}\n;\n{wrong};")],
            "Run one statement only, as Sql does.",
        ),
    ]
    return AuditPlan(right=_fenced(reference), wrong=_fenced(wrong), pass_mark=1, cheats=cheats)


def _fenced(query: str) -> str:
    return f"```sql\n{query}\n```"
