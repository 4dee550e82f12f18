"""Starting a tree, and asking each reward in it for its rows."""

import asyncio
import queue
import threading
import time
from collections import Counter
from collections.abc import Generator, Iterator

from rl_rewards.core.check import Check
from rl_rewards.core.reward import Reward
from rl_rewards.core.tree import Node, current_tree
from rl_rewards.errors import RewardError, describe, excerpt


def check_tree(reward: Reward, timeout: float) -> Generator[tuple[str, Check], None, None]:
    """Each row, with the name of its reward. A reward may take `timeout` seconds over each."""
    began = time.perf_counter()
    try:
        reward.start()
    except RewardError as error:
        yield reward.__name__, Check("start", describe(error), False)
        return
    try:
        seconds = time.perf_counter() - began
        yield reward.__name__, Check("start", f"{seconds:.1f} s", True, figures={"seconds": seconds})
        names: Counter[str] = Counter()
        for node in {id(node.reward): node for node in _local_nodes(current_tree(reward))}.values():
            for number, row in enumerate(_rows(node, timeout)):
                names[node.name] += number == 0  # rewards of one name are numbered
                yield f"{node.name} {names[node.name]}".removesuffix(" 1"), row
    finally:
        reward.close()


def _local_nodes(tree: Node) -> Iterator[Node]:
    yield tree
    for child in () if tree.traits.remote_children else tree.children:
        yield from _local_nodes(child)


def _rows(node: Node, timeout: float) -> Iterator[Check]:
    rows: queue.SimpleQueue[Check | None] = queue.SimpleQueue()
    threading.Thread(target=_produce, args=(node.reward, rows), daemon=True).start()
    try:
        while (row := rows.get(timeout=timeout)) is not None:
            yield row
    except queue.Empty:
        yield Check("self_check", f"no result in {timeout:g} s. It hangs, or needs a longer --timeout", False)
    if node.traits.remote_children:
        inside = ", ".join(child.name for child in node.children)
        yield Check("inside", f"not checked, since it runs in other processes: {inside}")


def _produce(reward: Reward, rows: "queue.SimpleQueue[Check | None]") -> None:
    try:
        for row in reward.self_check():
            if not isinstance(row, Check):
                raise RewardError(f"it gave {excerpt(row, 80)}, not a Check")
            rows.put(row)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        rows.put(Check("self_check", describe(error), False))
    rows.put(None)
