"""What a reward returns: one of four outcomes, with its reason and parts."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from rl_rewards.errors import describe, excerpt

Status = Literal["failed", "masked", "ok", "skipped"]
STATUSES: tuple[Status, ...] = get_args(Status)  # In a combination, each beats those after it.


@dataclass(frozen=True)
class Score:
    """What a reward gives one sample: a number, or the reason why there is none.

    Args:
        value: A finite number if the status is "ok", and otherwise None.
        status: "ok" for a verdict, however low; "skipped" if the reward does not apply to the prompt;
            "failed" if the scorer could not do its job; "masked" for a failure that `Tolerate` let through.
        reason: Why the sample got this score, in words for a log or a report.
        parts: The scores that this one was made from, by name. Trainers log them.
        error: The exception behind a failure, for its traceback. A pickle leaves it out.
        raw: The value before `Normalize`, which OpenRLHF's filter and the report use. Read it as `raw_value`.
            A combination that computes its value from normalised ones computes this from their `raw_value`.

    Example:
        >>> from rl_rewards import Score
        >>> score = Score(0.5, reason="one test of two passed", parts={"compiles": Score(1)})
        >>> score.value, score.status, score.parts["compiles"].value
        (0.5, 'ok', 1.0)
        >>> Score.failed("the judge is down").status
        'failed'
    """

    value: float | None
    status: Status = "ok"
    reason: str = ""
    parts: Mapping[str, "Score"] = field(default_factory=dict)
    error: BaseException | None = field(default=None, compare=False, repr=False, kw_only=True)
    raw: float | None = field(default=None, compare=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.status not in STATUSES:
            raise ValueError(f"a score's status is one of {', '.join(STATUSES)}, not {self.status!r}")
        if self.parts != {} and not _are_parts(self.parts):
            raise ValueError(f"a score's parts map names to Scores, but got {excerpt(self.parts, 80)}")
        if self.status != "ok":
            if self.value is not None:
                raise ValueError(f"a {self.status} score has no value, but got {self.value!r}")
        elif self.value is None or not math.isfinite(self.value):
            raise ValueError(f"an ok score needs a finite value, not {self.value!r}")
        else:
            object.__setattr__(self, "value", float(self.value))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "error": None}

    @classmethod
    def of(cls, result: Any, reason: str = "", parts: Mapping[str, "Score"] | None = None) -> "Score":
        """Read what a scorer returned: a finite number is ok, None is skipped, the rest has failed."""
        if isinstance(result, Score):
            return result
        if result is None:
            return cls(None, "skipped", reason, parts or {})
        try:
            return cls(result, "ok", reason, parts or {})
        except (TypeError, ValueError, OverflowError, RuntimeError):
            return cls(None, "failed", f"got {excerpt(result, 80)}, not a finite number", parts or {})

    @classmethod
    def failed(cls, cause: str | BaseException) -> "Score":
        """The scorer could not do its job. `cause` is a message, or the exception that stopped it."""
        if isinstance(cause, str):
            return cls(None, "failed", cause)
        return cls(None, "failed", describe(cause), error=cause)

    @property
    def raw_value(self) -> float | None:
        """The value that the sample would have got with every `Normalize` taken out."""
        return self.value if self.raw is None or self.value is None else self.raw

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form, which is shared by score files, logs and the server."""
        parts = {name: part.to_dict() for name, part in self.parts.items()}
        return {"score": self.value, "status": self.status, "reason": self.reason, "parts": parts}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Score":
        """Read a score that `to_dict` wrote, as in a row of a score file or a log."""
        parts = {name: cls.from_dict(part) for name, part in data.get("parts", {}).items()}
        return cls(data["score"], data["status"], data.get("reason", ""), parts)


def _are_parts(parts: object) -> bool:
    if not isinstance(parts, dict | Mapping):  # The test for a dict is much quicker, so it comes first.
        return False
    return all(isinstance(name, str) and isinstance(part, Score) for name, part in parts.items())


def strongest(statuses: Iterable[Status]) -> Status:
    """Return a combination's outcome: failed beats masked, masked beats ok, and ok beats skipped."""
    return min(statuses, key=STATUSES.index, default="skipped")


def part_name(name: str, taken: Container[str]) -> str:
    """Return the name, with a number if another part has it."""
    free, copies = name, 1
    while free in taken:
        copies += 1
        free = f"{name}_{copies}"
    return free


def walk_parts(score: Score, prefix: str = "") -> Iterator[tuple[str, Score]]:
    """Yield every part at any depth, under a path such as "correct/judge"."""
    for name, part in score.parts.items():
        yield prefix + name, part
        yield from walk_parts(part, f"{prefix}{name}/")
