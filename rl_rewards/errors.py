"""The errors this package raises, and how they are worded."""

import difflib
import importlib
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType


class RewardError(Exception):
    """A reward could not score. Every error that this package raises on purpose is one.

    A trainer's call raises it if a sample failed, and any call raises it for a bad setting or bad input.
    Raise it in your own `evaluate` to fail the samples, with its message as their reason.

    Example:
        >>> from rl_rewards import RewardError, as_reward
        >>> broken = as_reward(lambda sample: float("nan"), name="broken")
        >>> try:
        ...     broken(prompts=["Hi"], completions=["Hello"])
        ... except RewardError as error:
        ...     print(str(error).splitlines()[0])
        'broken' failed on 1 of 1 samples: got nan, not a finite number
    """

    worth_rerunning = True  # A sample that this error failed in a merged batch may pass alone.


class FatalError(RewardError):
    """Ends the whole call. It never becomes a score, so `Tolerate` cannot absorb it."""


class UsageError(FatalError, ValueError):
    """A setting, a config or the input is wrong. The message names the cause and the fix."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{error.name} is not installed. Install the '{extra}' extra, rl-rewards[{extra}]: "
            f"in a clone, pip install '.[{extra}]'"
        ) from error


def describe(error: BaseException) -> str:
    """Return one line on an exception. A `RewardError` has only its message; others get type and place."""
    if isinstance(error, RewardError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    place = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno} in {frames[-1].name})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def suggest(word: object, valid: Iterable[str]) -> str:
    """Return the sentence that follows an unknown name: the nearest valid one, and all of them."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(str(word).lower(), names, n=1, cutoff=0.5)
    return (f"Did you mean '{nearest[0]}'? " if nearest else "") + f"Choose from: {', '.join(names)}."


def excerpt(value: object, limit: int = 200) -> str:
    """Return untrusted text, quoted and cut to fit on one line of a message."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-(limit // 2) :]}"


def clip(text: str, limit: int) -> str:
    """Cut the middle out of a long text. The end stays, because a reply's answer is usually there."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [... {len(text) - 2 * half:,} more characters ...] {text[-half:]}"
