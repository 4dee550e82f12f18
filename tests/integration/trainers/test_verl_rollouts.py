"""verl's real data set, agent-loop worker, reward workers and replay buffer. Generation is scripted."""

import asyncio
import itertools
import json
import os
import uuid
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import ray
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from verl.experimental.reward_loop import RewardLoopManager
from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage
from verl.trainer.ppo.reward import load_reward_manager
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer, ReplayBufferAsync
from verl.trainer.ppo.v1.trainer_base import PPOTrainer
from verl.utils import tensordict_utils
from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
from verl.workers.rollout.replica import TokenOutput

from rl_rewards import RewardError
from rl_rewards.diagnostics.report.summary import read_report
from tests.integration.trainers.test_verl import recipe_config
from tests.support.docs import ROOT, runs_example
from tests.support.policy import CHATML, byte_tokenizer, tiny_policy
from tests.support.rollouts import expected_rollouts, rollout_config
from tests.support.server import serve_command

END, LIMIT = "<|im_end|>", 2048
MANAGER = """
from rl_rewards import *
from rl_rewards.trainers import verl_reward_manager
number = as_reward(lambda sample: float(sample.final_text), name="number")
RewardManager = verl_reward_manager({})
"""


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    """Its template opens the thinking, and [THINK] is a special token."""
    folder = tiny_policy(tmp_path_factory.mktemp("policy"))
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = CHATML + "{% if add_generation_prompt %}[THINK]{% endif %}"
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


def config_for(policy, *overrides):
    sizes = f"data.train_batch_size=2 data.max_response_length={LIMIT} actor_rollout_ref.rollout.n=3"
    small = f"{sizes} reward.num_workers=1 transfer_queue.backend.SimpleStorage.num_data_storage_units=1"
    config = recipe_config(f"actor_rollout_ref.model.path={policy}", *small.split(), *overrides)
    config.transfer_queue.enable = True
    OmegaConf.resolve(config)
    return config


@pytest.fixture(scope="module")
def cluster(policy):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]))
        ray.init(address="local", num_cpus=16, include_dashboard=False, object_store_memory=200 << 20)
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    tq.init(config_for(policy).transfer_queue)
    yield
    tq.close()
    ray.shutdown()


class Run:
    """The parts of a run between the data set and the advantages."""

    def __init__(self, config, folder):
        self.config, self.folder, self.replies = config, folder, {}
        self.rewards = RewardLoopManager(config)
        worker_class = AgentLoopWorkerTQ.__ray_metadata__.modified_class
        self.worker = worker_class(config, self, None, self.rewards.reward_loop_worker_handles)

    async def generate(self, prompt_ids, **_):
        tokenizer = self.worker.tokenizer
        asked = tokenizer.decode(prompt_ids)
        reply = next(next(replies) for question, replies in self.replies.items() if f"\n{question}<" in asked)
        return TokenOutput(token_ids=tokenizer.encode(reply)[:LIMIT])

    def step(self, replies, buffer_class=ReplayBuffer, partition="train", **columns):
        """Return each question's rewards in the batch that the trainer would get, and their advantages."""
        self.replies = {question: itertools.cycle(texts) for question, texts in replies.items()}
        row = {"data_source": "math", "reward_model": {"ground_truth": "54"}, "extra_info": {"answer": "x"}}
        rows = [{"prompt": [{"role": "user", "content": question}], **row, **columns} for question in replies]
        pd.DataFrame(rows).to_parquet(path := self.folder / f"{uuid.uuid4()}.parquet")
        data = RLHFDataset(str(path), self.worker.tokenizer, self.config.data)
        fields = collate_fn([data[index] for index in range(len(data))])
        fields["uid"] = uids = np.array([str(uuid.uuid4()) for _ in rows], dtype=object)
        batch = tensordict_utils.get_tensordict(fields)
        tensordict_utils.assign_non_tensor_data(batch, "global_steps", 7)
        tensordict_utils.assign_non_tensor_data(batch, "validate", partition == "val")
        tags = [{"is_prompt": True, "status": "pending", "global_steps": 7} for _ in uids]
        tq.kv_batch_put(keys=list(uids), partition_id=partition, tags=tags)

        async def roll_out():
            await self.worker.generate_sequences(batch)
            await asyncio.gather(*self.worker.background_tasks)

        asyncio.run(roll_out())
        mode = "sync" if buffer_class is ReplayBuffer else "colocate_async"
        buffer = buffer_class(mode, {}, None, "drop", {}, poll_interval=0.05, refill_fn=pytest.fail)
        try:
            keys = sorted(buffer.sample(7, partition, len(rows))[0].keys)
            scores = tq.kv_batch_get(keys=keys, partition_id=partition, select_fields=["rm_scores"])
        finally:
            for name, items in tq.kv_list().items():
                if items:
                    tq.kv_clear(keys=list(items), partition_id=name)
        rewards = torch.tensor([[row.sum()] for row in scores["rm_scores"]])
        groups = np.array([key.split("_")[0] for key in keys])
        advantages, _ = compute_grpo_outcome_advantage(rewards.clone(), torch.ones_like(rewards), groups)
        self.advantages = {
            q: sorted(advantages[groups == uid, 0].tolist()) for q, uid in zip(replies, uids, strict=True)
        }
        return {q: sorted(rewards[groups == uid, 0].tolist()) for q, uid in zip(replies, uids, strict=True)}


@contextmanager
def running(policy, folder, source, *overrides):
    (folder / "file.py").write_text(source)
    run = Run(config_for(policy, f"reward.reward_manager.module.path={folder}/file.py", *overrides), folder)
    try:
        yield run
    finally:
        for worker in run.rewards.reward_loop_workers:
            ray.kill(worker)


def answers(*texts):
    return [f"[/THINK]{text}{END}" for text in texts]


@runs_example("trainers/verl.md", containing="verl_reward_manager")
def test_the_reward_gets_verls_facts_and_gives_the_one_score(example, cluster, policy, tmp_path):
    config = {"type": "log", "path": str(tmp_path / "log.jsonl"), "reward": rollout_config(policy)}
    (tmp_path / "reward.yaml").write_text(json.dumps(config))
    rollouts = expected_rollouts("[THINK]", 30, policy)
    with running(policy, tmp_path, example.replace("/path/to", str(tmp_path))) as run:
        run.step({"How many?": ["It is 54. " * LIMIT, *answers("54", "52")]})
        logged = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
        scores = run.step({f"Case {number}": [text + END] for number, (text, _) in enumerate(rollouts)})
    assert list(scores.values()) == [pytest.approx([expected] * 3) for _, expected in rollouts]

    assert sorted((row["truncated"], row["parts"]["a"]["score"]) for row in logged) == [
        (0, 0),
        (0, 1),
        (1, 0),
    ]
    (facts,) = {(row["prefill"], row["step"], row["reference"], row["group"]) for row in logged}
    assert facts[:3] == ("[THINK]", 7, "54")
    assert logged[0]["prompt"] == [{"role": "user", "content": "How many?"}]
    assert (logged[0]["info"]["data_source"], logged[0]["info"]["answer"]) == ("math", "x")


def test_validation_is_marked_in_the_log(cluster, policy, tmp_path):
    with running(policy, tmp_path, MANAGER.format(f"Log(number, '{tmp_path}/log.jsonl')")) as run:
        run.step({"a": answers("1")})
        run.step({"a": answers("2")}, partition="val")
    logged = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [(row["score"], row.get("evaluation")) for row in logged] == [(1, None)] * 3 + [(2, True)]


def test_the_report_reads_what_verl_dumps(tmp_path):
    for step in (9, 10):
        extras = {"uid": ["a_0_0", "a_1_0", "b_0_0", "b_1_0"], "acc": [True, False, True, True]}
        columns = (["Q"] * 4, ["1", "2", "1", "1"], ["1"] * 4, [step, 0, step, step], extras)
        PPOTrainer._write_generations(*columns, str(tmp_path), step)
    (reward,) = read_report([tmp_path]).rewards
    assert reward.reward.ends == (6.75, 7.5)
    assert (reward.flat.mean, reward.parts["acc"].mean) == (0.5, 0.75)


def test_what_is_left_out_and_what_stops_the_run(cluster, policy, tmp_path):
    routes = (
        "{'math': Tolerate(number, max_rate=0.006), 'strict': number, 'other': as_reward(lambda _: None)}"
    )
    source = MANAGER.format(f"Route('data_source', {routes})")
    with running(policy, tmp_path, source, "reward.num_workers=2") as run:
        replies = {"a": answers("-3", "oops", "-1"), "b": answers("oops", "-5", "oops")}
        assert run.step(replies) == {"a": [-3, -1], "b": [-5, -5]}
        assert run.advantages["b"] == [0, 0]
        assert run.step({"a": answers("oops"), "b": answers("1")}, partition="val") == {"a": [], "b": [1]}
        with pytest.raises(RuntimeError, match="no materializable trajectories"):  # Every sample is left out.
            run.step({"a": answers("1")}, data_source="other")

        for buffer_class in (ReplayBuffer, ReplayBufferAsync):
            with pytest.raises(ValueError, match=r"the reward stopped the run.*could not convert"):
                run.step({"a": answers("1", "oops", "2")}, buffer_class, data_source="strict")
        with pytest.raises(ValueError, match=r"the reward stopped the run.*poetry"):
            run.step({"a": answers("1")}, data_source="poetry")
        with pytest.raises(ValueError, match=r"the reward stopped the run.*over max_rate"):
            run.step({f"q{number}": answers("1", "oops", "oops") for number in range(8)})


GROUPS = ("actor_rollout_ref.rollout.val_kwargs.n=3", "data.val_batch_size=8", "reward.num_workers=2")


@pytest.mark.parametrize("is_served", [False, True])
def test_a_group_reward_gets_whole_groups_from_two_workers(is_served, cluster, policy, tmp_path):
    (tmp_path / "reward.yaml").write_text("{type: normalize, reward: verifier, scale: false}")
    with serve_command(tmp_path, "reward.yaml", "--group-size=3") as server:
        reward = f"RemoteReward('{server.url}', 'native')" if is_served else f"load('{tmp_path}/reward.yaml')"
        with running(policy, tmp_path, MANAGER.format(reward), *GROUPS) as run:
            scores = run.step({f"q{number}": answers("54", "1", "2") for number in range(6)})
    assert list(scores.values()) == [pytest.approx([-1 / 3, -1 / 3, 2 / 3])] * 6


def test_a_failure_of_the_plain_function_stops_the_run_too(cluster, policy, tmp_path):
    source = MANAGER.replace("verl_reward_manager", "verl_compute_score").replace(
        "RewardManager", "compute_score"
    )
    naive = ["reward.reward_manager.source=register", "reward.reward_manager.name=naive"]
    path = f"reward.custom_reward_function.path={tmp_path}/file.py"
    with running(policy, tmp_path, source.format("Sum([number], prefill='')"), *naive, path) as run:
        assert run.step({"a": answers("1", "2", "3")}) == {"a": [1, 2, 3]}
        with pytest.raises(ValueError, match=r"the reward stopped the run.*could not convert"):
            run.step({"a": answers("1", "oops", "3")})


@pytest.mark.parametrize(
    ("reward", "overrides", "message"),
    [
        ("Tolerate(number)", ["trainer.use_v1=False"], "Give Tolerate a fallback"),
        ("number", ["reward.reward_model.enable=True"], "this manager uses neither"),
        ("Normalize(number)", [], "val_kwargs.n=3"),
        ("Normalize(number)", [*GROUPS, "data.train_batch_size=1000"], "reward.num_workers=12"),
        ("Normalize(number, by='batch')", GROUPS, "compares a whole batch"),
        ("number", ["SAMPLER.path=FILE", "SAMPLER.name=RewardManager"], "custom_sampler must inherit"),
    ],
)
def test_a_mode_that_cannot_work_is_refused_at_the_start(
    reward, overrides, message, cluster, policy, tmp_path
):
    (file := tmp_path / "file.py").write_text(MANAGER.format(reward))
    overrides = [
        o.replace("SAMPLER", "trainer.v1.sampler.custom_sampler").replace("FILE", str(file))
        for o in overrides
    ]
    config = config_for(policy, f"reward.reward_manager.module.path={file}", *overrides)
    with pytest.raises(RewardError, match=message):
        load_reward_manager(config, byte_tokenizer())
    # A worker that fails to start is only logged, so the trainer must hear of this too.
    with pytest.raises(ValueError, match=message):
        ReplayBuffer("sync", {}, None, "drop", {}).sample(0, "train", 1)
    tq.kv_clear(keys=list(tq.kv_list()["train"]), partition_id="train")
