"""The examples of docs/configs.md."""

from tests.release.manual import save_config, shell

save_config(r"""
type: sum
weights: {format: 0.1}
parts:
  correct:
    type: cascade
    stages:
      - verifier
      - {type: judge, model: my-judge, url: "${JUDGE_URL:-http://127.0.0.1:8000/v1}"}
  format: format
""")

from rl_rewards import load

reward = load("reward.yaml")
assert list(reward.parts) == ["correct", "format"]

shell("printf 'def short(sample):\\n    return len(sample.final_text) < 10\\n' > mine.py", status=0)

shell("printf 'type: python\\npath: mine:short\\n' > short.yaml", status=0)

shell('echo \'{"prompt": "Hi", "completion": "Hello"}\' | rl-rewards score short.yaml', status=0)
