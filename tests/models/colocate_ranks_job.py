"""Starts four real ranks with fake GPUs. Each runs every scenario and saves what its trainer would see."""

import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers.models.llama.modeling_llama  # noqa: F401  (Slow imports go before the fork.)

import rl_rewards.models.engines.vllm.engine  # noqa: F401
from rl_rewards import Cascade, Gate, RewardError, Sample, Sum, Tolerate, as_reward
from tests.support.colocation import GIB, FakeVllm, fake_gpus

WORLD = 4
not_empty = as_reward(lambda sample: sample.completion != "")


def samples_of(rank):
    return [Sample("Tell me", f"rank {rank} says {n}") for n in range(rank + 1)]


def call(reward, samples):
    return reward(prompts=[s.prompt for s in samples], completions=[s.completion for s in samples])


def shared(fake_vllm, rank, label="a", size=2):
    return fake_vllm.reward(f"{label}{rank}", colocate=True, tensor_parallel_size=size)


def gated(fake_vllm, rank, free_bytes):
    """The gate leaves no samples for rank 0, a group's leader, or for rank 3, a follower. Rank 1 is late."""
    reward = Gate(not_empty, shared(fake_vllm, rank), otherwise=-9)
    reward.start()
    for step in range(2):
        if rank == 1:
            time.sleep(0.3)
        fake_vllm.record("arrive", rank=rank, step=step)
        result = call(reward, [Sample("Tell me", "")] if rank in (0, 3) else samples_of(rank))
        fake_vllm.record("leave", rank=rank, step=step)
    return result


def idle_group(fake_vllm, rank, free_bytes):
    """The first stage settles every sample of ranks 0 and 1."""
    return call(Cascade([as_reward(lambda sample: rank < 2), shared(fake_vllm, rank)]), samples_of(rank))


def mixed(fake_vllm, rank, free_bytes):
    parts = [
        shared(fake_vllm, rank, "a", 4),
        fake_vllm.reward(f"b{rank}", colocate=True),
        shared(fake_vllm, rank, "c"),
    ]
    return call(Sum(parts), samples_of(rank))


def crashed(fake_vllm, rank, free_bytes):
    fake_vllm.inject_fault("score", "crash", f"a{rank}", times=2 if rank == 0 else 1)
    reward = Tolerate(shared(fake_vllm, rank), fallback=-9, max_rate=1)
    return [call(reward, samples_of(rank)) for _ in range(2)]


def crowded(fake_vllm, rank, free_bytes):
    reward = shared(fake_vllm, rank)
    call(reward, samples_of(rank))
    if rank == 3:
        free_bytes[0] = GIB // 100
    return call(reward, samples_of(rank))


def alone(fake_vllm, rank, free_bytes):
    return shared(fake_vllm, rank).score(samples_of(rank))


def run(rank, folder, model):
    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE=str(WORLD), CUDA_VISIBLE_DEVICES=str(7 - rank))
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=WORLD)
    for scenario in (gated, idle_group, mixed, crashed, crowded, alone):
        (folder / scenario.__name__).mkdir(exist_ok=True)
        fake_vllm = FakeVllm(folder / scenario.__name__, model)
        with pytest.MonkeyPatch.context() as patch:
            try:
                result = scenario(fake_vllm, rank, fake_gpus(patch, fake_vllm))
            except RewardError as error:
                result = str(error)
        (fake_vllm.folder / f"{rank}.json").write_text(json.dumps(result))
        torch.distributed.barrier()
        for reward in fake_vllm.rewards:
            reward.close()


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run, args=(r, Path(sys.argv[1]), sys.argv[2])) for r in range(WORLD)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
