"""What a reward returns: one of four outcomes, with its reason and parts."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from rl_rewards.errors import describe, excerpt

Status = Literal["failed", "masked", "ok", "skipped"]
STATUSES: tuple[Status, ...] = get_args(Status)  # in a combination, each beats those after it


@dataclass(frozen=True)
class Score:
    """A verdict, or why there is none. `value` is a finite float exactly when `status` is "ok".

    `error` is the exception behind a failure, kept for its traceback. It stays in this process.
    `raw` is the value before `Normalize`, if one had a hand in this score.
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
        if isinstance(cause, str):
            return cls(None, "failed", cause)
        return cls(None, "failed", describe(cause), error=cause)

    @property
    def raw_value(self) -> float | None:
        """What the tree would have given with each `Normalize` taken out."""
        return self.value if self.raw is None or self.value is None else self.raw

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, shared by score files, logs and the server."""
        parts = {name: part.to_dict() for name, part in self.parts.items()}
        return {"score": self.value, "status": self.status, "reason": self.reason, "parts": parts}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Score":
        parts = {name: cls.from_dict(part) for name, part in data.get("parts", {}).items()}
        return cls(data["score"], data["status"], data.get("reason", ""), parts)


def _are_parts(parts: object) -> bool:
    return isinstance(parts, (dict, Mapping)) and all(
        isinstance(name, str) and isinstance(part, Score) for name, part in parts.items()
    )


def strongest(statuses: Iterable[Status]) -> Status:
    """The outcome of a combination: failed beats masked, masked beats ok, and ok beats skipped."""
    return min(statuses, key=STATUSES.index, default="skipped")


def part_name(name: str, taken: Container[str]) -> str:
    """The name, with a number if another part has it."""
    free, copies = name, 1
    while free in taken:
        copies += 1
        free = f"{name}_{copies}"
    return free


def walk_parts(score: Score, prefix: str = "") -> Iterator[tuple[str, Score]]:
    """Every part at any depth, under a path such as "correct/judge"."""
    for name, part in score.parts.items():
        yield prefix + name, part
        yield from walk_parts(part, f"{prefix}{name}/")
