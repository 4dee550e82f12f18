"""The entry point that NeMo Gym starts. It becomes `rl-rewards serve`, at the address that Gym has chosen."""

import os
import sys
from pathlib import Path

import yaml

config = yaml.safe_load(os.environ["NEMO_GYM_CONFIG_DICT"])
(server,) = config[os.environ["NEMO_GYM_CONFIG_PATH"]]["resources_servers"].values()
address = ["--host", server["host"], "--port", str(server["port"])]
reward = str(Path(__file__).with_name("reward.yaml"))
os.execv(sys.executable, [sys.executable, "-m", "rl_rewards", "serve", reward, *address])
