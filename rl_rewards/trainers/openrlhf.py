"""OpenRLHF's `.py` reward file."""

import importlib.metadata
import logging
import re
from collections.abc import Callable, Sequence
from typing import Any

from rl_rewards.core.reward import Reward
from rl_rewards.core.tree import Node
from rl_rewards.errors import UsageError, describe, require
from rl_rewards.runtime.loop import run_sync
from rl_rewards.trainers.limits import OPENRLHF_ESTIMATOR, refuse_colocation, refuse_groups, tree_for_adapter
from rl_rewards.trainers.reader import NO_LABEL, RolloutReader
from rl_rewards.trainers.references import Source
from rl_rewards.trainers.scorer import SharedScorer
from rl_rewards.trainers.scores import ScoreConverter

logger = logging.getLogger(__name__)


def openrlhf_reward_func(
    reward: Reward,
    *,
    references: Source | None = None,
    tokenizer: Any = None,
    skipped: float | None = None,
    scores_from: str | None = None,
) -> Callable[..., Any]:
    """The `reward_func` for a Python file that you give OpenRLHF in place of a reward server's URL.

    Each of OpenRLHF's engines loads its own copy of the reward, so put a model behind `rl-rewards serve`
    instead. A failed or masked sample raises `RewardError`. Rewards that need whole groups are refused.

    Args:
        reward: The reward, such as `load("reward.yaml")`.
        references: Where to find the reference and other columns by the question, if OpenRLHF's labels are
            not enough: a file, a mapping from question to reference, or a data set's rows.
        tokenizer: The policy's tokenizer or its name, if its chat template is not one of the common ones.
        skipped: The value of a skipped sample. OpenRLHF cannot skip, so without it such a sample is an error.
        scores_from: The part, such as "correct", that OpenRLHF's dynamic filtering reads as `scores`.
            The filter keeps a group whose mean is strictly between 0 and 1.

    Returns:
        A function of `queries`, `prompts` and `labels`, where a query is a prompt and its completion as one
        text. Its result has the form that the installed OpenRLHF reads.

    Example:
        >>> from rl_rewards import Verifier
        >>> from rl_rewards.trainers import openrlhf_reward_func
        >>> reward_func = openrlhf_reward_func(Verifier())
        >>> reward_func(["What is 2 + 2? It is 4."], ["What is 2 + 2?"], ["4"])["rewards"]
        [1.0]
    """
    root = tree_for_adapter(reward)
    _check_tree(root)
    converter = ScoreConverter(root, skipped, scores_from)
    reader = RolloutReader(root, references, tokenizer)
    scorer = SharedScorer(reward, _check_tree)
    version = _installed_version()
    if version and version < (0, 8, 3):
        raise UsageError("a reward file needs OpenRLHF 0.8.3 or later. Upgrade it, or use rl-rewards serve.")
    wants_tensors = version is not None and version < (0, 9, 0)

    # This must be a function: up to 0.9.0 OpenRLHF hands it to `ray.remote`, which takes no other callable.
    def reward_func(
        queries: Sequence[str], prompts: Sequence[str] | None = None, labels: Sequence[Any] | None = None
    ) -> Any:
        try:
            prompts = [""] * len(queries) if prompts is None else prompts
            labels = [NO_LABEL] * len(queries) if labels is None else labels
            if isinstance(queries, str) or not len(queries) == len(prompts) == len(labels):
                raise UsageError("queries, prompts and labels must be lists, with one entry a sample")
            samples = list(map(reader.read, queries, prompts, labels))
            scores = run_sync(scorer.score(samples, reader.missing(labels)))
            reply = converter.for_openrlhf(samples, scores)
            return _as_tensors(reply) if wants_tensors else reply
        except Exception as error:
            # OpenRLHF swallows the exception, and dies later of the missing reward.
            logger.error("No reward for OpenRLHF: %s", describe(error))
            raise

    return reward_func


def _check_tree(root: Node) -> None:
    refuse_groups(root, "OpenRLHF", OPENRLHF_ESTIMATOR)
    refuse_colocation(root, "OpenRLHF")


def _installed_version() -> tuple[int, ...] | None:
    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("openrlhf"))[:3]))
    except importlib.metadata.PackageNotFoundError:
        return None


def _as_tensors(reply: dict[str, Any]) -> dict[str, Any]:
    tensor = require("torch", "models").tensor
    logs = {key: tensor(values) for key, values in reply["extra_logs"].items()}
    return {"rewards": tensor(reply["rewards"]), "scores": tensor(reply["scores"]), "extra_logs": logs}
