"""RRHF's input: `[prompt, [responses...], chosen, rejected]` on each line."""

from collections.abc import Iterator
from pathlib import Path

from rl_rewards.core.columns import without
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample
from rl_rewards.core.tree import Tree
from rl_rewards.data.row import Row
from rl_rewards.data.rows import read_values
from rl_rewards.data.samples import Item
from rl_rewards.errors import excerpt

# RRHF's script puts a space between the prompt and the response, though its model was trained with none.
SEPARATOR_COLUMN = "rrhf_separator"


def read_rrhf(path: Path, reward: Reward, encoding: str | None = None) -> Iterator[Item]:
    """Each line as a row of RRHF's output, still without its scores."""
    need = Tree(reward).need("needs_reference")
    error = f"'{reward.__name__}' needs a reference, and RRHF's format has none. Use a reward model."
    for row in read_values(path, encoding=encoding):
        match row.data:
            case [str(prompt), list(sampled), str(chosen), str(rejected)] if all(
                isinstance(r, str) for r in sampled
            ):
                responses = [*sampled, chosen, rejected]
                bare = (Sample(prompt, response, info={SEPARATOR_COLUMN: " "}) for response in responses)
                samples = [without("reference", sample, need, error) for sample in bare]
                yield Item(Row(row.place, {"prompt": prompt, "response": responses}), samples, many=True)
            case other:
                raise row.error(
                    f"expected [prompt, [responses...], chosen, rejected], not {excerpt(other, 120)}"
                )
