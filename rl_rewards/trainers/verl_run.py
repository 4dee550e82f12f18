"""Stopping a verl run. Its default trainer catches a reward's exception, drops the sample and trains on."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rl_rewards.errors import RewardError, describe


class LeftOut(RewardError):
    """Raised so that verl leaves a sample out of training. It does not stop the run."""


@contextmanager
def stopping_the_run_on_error() -> Iterator[None]:
    try:
        yield
    except LeftOut:
        raise
    except Exception as error:
        if uses_transfer_queue():
            _post_failure(describe(error))
        raise


def uses_transfer_queue() -> bool:
    """Tell whether this process belongs to a run of the default trainer, whose samples go through a queue."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return False
    try:
        ray.get_actor("TransferQueueController", namespace="transfer_queue")
    except ValueError:
        return False
    return True


def is_validation_group(uid: str) -> bool:
    """verl does not tell a reward that it is validating, but its queue shows that."""
    import transfer_queue

    transfer_queue.init()
    return uid in (transfer_queue.kv_list(partition_id="val") or {}).get("val", {})


def _post_failure(cause: str) -> None:
    """Put a prompt in the queue whose status is the cause. The replay buffer raises on an unknown status.

    It is there before the failed sample's group ends, so the trainer meets it before it trains on that group.
    """
    import transfer_queue

    transfer_queue.init()
    tag = {"is_prompt": True, "global_steps": 0, "status": f"the reward stopped the run. {cause}"}
    transfer_queue.kv_put(key="rl-rewards-failure", partition_id="train", tag=tag)
