"""Four real ranks with pretend GPUs. Each runs every scenario and saves what its trainer would see."""

import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers.models.llama.modeling_llama  # noqa: F401  (imported once, before the ranks fork)

import rl_rewards.models.engines.vllm.engine  # noqa: F401
from rl_rewards import Cascade, Gate, RewardError, Sample, Sum, Tolerate, as_reward
from tests.support.colocation import GIB, Rig, pretend_gpus

WORLD = 4
not_empty = as_reward(lambda sample: sample.completion != "")


def samples_of(rank):
    return [Sample("Tell me", f"rank {rank} says {n}") for n in range(rank + 1)]


def call(reward, samples):
    return reward(prompts=[s.prompt for s in samples], completions=[s.completion for s in samples])


def shared(rig, rank, label="a", size=2):
    return rig.reward(f"{label}{rank}", colocate=True, tensor_parallel_size=size)


def gated(rig, rank, room):
    """Ranks 0, a leader, and 3, a follower, are left with no samples. Rank 1 is late."""
    reward = Gate(not_empty, shared(rig, rank), otherwise=-9)
    reward.start()
    for step in range(2):
        time.sleep(0.3 * (rank == 1))
        rig.note("arrive", rank=rank, step=step)
        result = call(reward, [Sample("Tell me", "")] if rank in (0, 3) else samples_of(rank))
        rig.note("leave", rank=rank, step=step)
    return result


def idle_team(rig, rank, room):
    """The first stage settles every sample of ranks 0 and 1."""
    return call(Cascade([as_reward(lambda sample: rank < 2), shared(rig, rank)]), samples_of(rank))


def mixed(rig, rank, room):
    parts = [shared(rig, rank, "a", 4), rig.reward(f"b{rank}", colocate=True), shared(rig, rank, "c")]
    return call(Sum(parts), samples_of(rank))


def crashed(rig, rank, room):
    rig.order("score", "crash", f"a{rank}", times=2 if rank == 0 else 1)
    reward = Tolerate(shared(rig, rank), fallback=-9, max_rate=1)
    return [call(reward, samples_of(rank)) for _ in range(2)]


def crowded(rig, rank, room):
    reward = shared(rig, rank)
    call(reward, samples_of(rank))
    room[0] = GIB // 100 if rank == 3 else room[0]
    return call(reward, samples_of(rank))


def alone(rig, rank, room):
    return shared(rig, rank).score(samples_of(rank))


def run(rank, folder, model):
    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE=str(WORLD), CUDA_VISIBLE_DEVICES=str(7 - rank))
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=WORLD)
    for scenario in (gated, idle_team, mixed, crashed, crowded, alone):
        (folder / scenario.__name__).mkdir(exist_ok=True)
        rig = Rig(folder / scenario.__name__, model)
        with pytest.MonkeyPatch.context() as patch:
            try:
                result = scenario(rig, rank, pretend_gpus(patch, rig))
            except RewardError as error:
                result = str(error)
        (rig.folder / f"{rank}.json").write_text(json.dumps(result))
        torch.distributed.barrier()
        for reward in rig.rewards:
            reward.close()


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run, args=(r, Path(sys.argv[1]), sys.argv[2])) for r in range(WORLD)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
