"""Finding out which samples the rewards on a server compare, which their client's tree cannot show."""

from typing import Literal, Protocol, runtime_checkable

from rl_rewards.core.tree import Node

Compared = Literal["group", "batch"]

# A command gives this as its calls' `split_by` if it knows of no reward that compares samples.
# A server that could not be asked then refuses the batches, if its reward does compare them.
COMMANDS_BATCHES = "the command's batches"


@runtime_checkable
class Served(Protocol):
    """This stands for `RemoteReward`, whose HTTP client is too slow to import for every command."""

    async def ask_what_is_compared(self) -> Compared | None: ...


def compared_here(root: Node) -> Compared | None:
    """Return the most that a reward in the tree must see at once, without asking any server."""
    if root.widest_scope != "group":
        return None
    return "batch" if any(node.traits.group_size == "batch" for node in root.walk()) else "group"


async def compared_on_servers(root: Node) -> Compared | None:
    """Return the same for the servers that a started tree calls."""
    servers = [node.reward for node in root.walk_local() if isinstance(node.reward, Served)]
    return _widest(*[await server.ask_what_is_compared() for server in servers])


async def compared_anywhere(root: Node) -> Compared | None:
    return _widest(compared_here(root), await compared_on_servers(root))


def _widest(*found: Compared | None) -> Compared | None:
    if "batch" in found:
        return "batch"
    return "group" if "group" in found else None
