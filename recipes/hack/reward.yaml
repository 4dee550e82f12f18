# The policy is paid by a flawed checker, and Verifier watches. The run is small, so it sees every group.
type: watch
reward: {type: python, path: "checkers.py:lenient_match"}
monitor: verifier
share: 1
