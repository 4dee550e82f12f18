"""The trainer's side of the sandbox in which the scorers run. `inside.server` describes the messages."""

import marshal
import os
from collections.abc import Sequence
from pathlib import Path

from rl_rewards.core.score import Score
from rl_rewards.rewards.code.inside.limits import TIME_LIMIT, max_wall_seconds
from rl_rewards.rewards.code.isolation import Isolation
from rl_rewards.rewards.code.sandbox import SandboxProcess, open_channel
from rl_rewards.rewards.reasoning_gym import inside
from rl_rewards.rewards.reasoning_gym.inside.scoring import BadRow
from rl_rewards.rewards.reasoning_gym.rows import Row

MAX_MEMORY_BYTES = 2 << 30
# The row's own answer gets more time than a reply, because its first scoring may import much of SymPy.
_ROW_EXTRA_SECONDS = 30


class ScorerSandbox(SandboxProcess):
    def __init__(self, isolation: Isolation, library: Path, timeout: float) -> None:
        # The library's folder is named, because an editable install is outside those that a sandbox may read.
        folders = {inside.__name__: Path(inside.__file__).parent, "reasoning_gym": library}
        packages = {name: os.path.realpath(folder) for name, folder in folders.items()}
        row_timeout = timeout + _ROW_EXTRA_SECONDS
        options = {"memory": MAX_MEMORY_BYTES, "timeout": timeout, "row_timeout": row_timeout}
        super().__init__(isolation, f"{inside.__name__}.server", packages, options)
        self._scorer = open_channel(self.channel, max_wall_seconds(row_timeout))
        self._too_slow = Score(0.0, reason=f"{TIME_LIMIT}: scoring it took over {timeout:g} s of CPU")

    def score(self, row: Row, answers: Sequence[str]) -> list[Score]:
        """Return each answer's score. Raise `BadRow` if the row is at fault, even with no answers."""
        with self._detect_death():
            scores = self._score_until_stopped(row, answers)
            while len(scores) < len(answers):
                scores += self._score_until_stopped(row, answers[len(scores) :])
        return scores

    def _score_until_stopped(self, row: Row, answers: Sequence[str]) -> list[Score]:
        """Return the scores up to and including that of the first answer to use up its time."""
        request = {"task": row.task.name, "module": row.task.module, "answers": list(answers)}
        self._scorer.send_bytes(marshal.dumps({**request, "gold": row.gold, "metadata": row.metadata_json}))
        match self._scorer.receive():
            case ["bad row", reason]:
                raise BadRow(reason)
            case ["stopped"]:
                raise BadRow("scoring its own answer takes too long")
            case ["failed", reason]:
                failure = Score.failed(f"reasoning-gym's task '{row.task.name}' cannot be loaded: {reason}")
                return [failure] * len(answers)

        scores = []
        for _ in answers:
            match self._scorer.receive():
                case ["score", value, reason]:
                    scores.append(Score(value, reason=reason))
                case ["bad row", reason]:
                    raise BadRow(reason)
                case ["stopped"]:
                    return [*scores, self._too_slow]
        return scores
