"""The shipped GRPO recipe, through OpenRLHF's own program: Ray, vLLM, our server and DeepSpeed."""

import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from statistics import mean

import psutil
import pytest
from safetensors.torch import load_file

from tests.support.commands import free_port, run
from tests.support.docs import ROOT
from tests.support.openrlhf import PLACEHOLDERS, write_placeholders
from tests.support.policy import tiny_policy

FLAGS = (
    "--rollout.batch_size 2 --rollout.n_samples_per_prompt 4 --rollout.micro_batch_size 4 "
    "--rollout.max_new_tokens 8 --train.batch_size 8 --train.micro_batch_size 4 --data.max_len 128 "
    "--actor.adam.lr 0.01 --actor.lr_warmup_ratio 0 --algo.kl.init_coef 0 --ds.attn_implementation eager "
    "--vllm.enforce_eager --vllm.sync_backend gloo --vllm.gpu_memory_utilization 0.1 --logger.logging_steps 1"
)
REWARD = {
    "type": "log",
    "path": "rewards.jsonl",
    "reward": {"type": "sum", "parts": {"sum": {"type": "python", "path": "tests.support.rewards:checksum"}}},
}


@pytest.fixture
def variables(tmp_path, monkeypatch):
    from ray.cluster_utils import Cluster

    flash_attn = {name: names for name, names in PLACEHOLDERS.items() if name.startswith("flash_attn")}
    folders = [
        Path(__file__).with_name("cpu_shim"),
        write_placeholders(tmp_path / "absent", flash_attn),
        ROOT,
    ]
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        "DS_ACCELERATOR": "cpu",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    # The GPU is only Ray's bookkeeping.
    node = {"num_cpus": 4, "num_gpus": 1, "node_ip_address": "127.0.0.1", "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"object_store_memory": 200 * 2**20})
    yield variables | {"RAY_ADDRESS": cluster.address}
    cluster.shutdown()
    # vLLM's processes outlive their actor. The path marks them as ours.
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("PYTHONPATH") == variables["PYTHONPATH"]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.mark.timeout(1800)
def test_two_steps_of_grpo_learn_from_the_servers_rewards(tmp_path, variables):
    policy = Path(tiny_policy(tmp_path / "policy"))
    rows = [{"prompt": f"What is {n} + 1?", "label": str(n + 1)} for n in range(4)]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "reward.json").write_text(json.dumps(REWARD))
    variables |= {
        "PYTHON": sys.executable,
        "MODEL": str(policy),
        "DATA": str(tmp_path / "data.jsonl"),
        "GPUS": "1",
    }
    variables |= {"REWARD": "reward.json", "REWARD_PORT": str(free_port()), "OUT": str(tmp_path / "out")}
    recipe = ROOT / "recipes/openrlhf_grpo.sh"
    result = run(recipe, *FLAGS.split(), cwd=tmp_path, env=variables, check=True, timeout=1700)

    served = [json.loads(line)["score"] for line in (tmp_path / "rewards.jsonl").read_text().splitlines()]
    steps = re.findall(r"Global step \d+: .*", result.stdout + result.stderr)
    trained_on = [float(re.search(r"'sum': ([\d.]+)", step)[1]) for step in steps]
    assert trained_on == pytest.approx([mean(served[:8]), mean(served[8:])], rel=0.01)
    before, after = (load_file(folder / "model.safetensors") for folder in (policy, tmp_path / "out/model"))
    assert any((after[name].float() - before[name]).abs().max() > 0.005 for name in before)
