"""RRHF's input: `[prompt, [responses...], chosen, rejected]` on each line."""

from collections.abc import Iterator
from pathlib import Path

from rl_rewards.core.columns import Missing, check_tree_inputs
from rl_rewards.core.sample import Sample
from rl_rewards.core.tree import Node
from rl_rewards.data.row import Row
from rl_rewards.data.rows import read_values
from rl_rewards.data.samples import Item
from rl_rewards.errors import excerpt

# RRHF's script puts a space between the prompt and the response, though its model was trained with none.
SEPARATOR_COLUMN = "rrhf_separator"
_NO_REFERENCES = Missing("RRHF's format has none. Use a reward model.")


def read_rrhf(path: Path, root: Node, encoding: str | None = None) -> Iterator[Item]:
    """Each line as a row of RRHF's output, still without its scores."""
    for row in read_values(path, encoding=encoding):
        match row.data:
            case [str(prompt), list(sampled), str(chosen), str(rejected)] if all(
                isinstance(r, str) for r in sampled
            ):
                responses = [*sampled, chosen, rejected]
                samples = [Sample(prompt, response, info={SEPARATOR_COLUMN: " "}) for response in responses]
                check_tree_inputs(root, samples, _NO_REFERENCES)
                output_row = Row(row.place, {"prompt": prompt, "response": responses})
                yield Item(output_row, samples, _NO_REFERENCES, many=True)
            case other:
                raise row.error(
                    f"expected [prompt, [responses...], chosen, rejected], not {excerpt(other, 120)}"
                )
