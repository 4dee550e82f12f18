# The ordinary demo under a Watch, which should raise no alarm:
#   python recipes/trl_grpo.py --reward recipes/hack/honest.yaml
type: watch
reward: verifier
monitor: {type: python, path: "checkers.py:exact_match"}
share: 1
