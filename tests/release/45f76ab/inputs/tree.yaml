type: sum
name: total
weights: {format: 0.1, brief: 0.5, runs: 0}
parts:
  correct:
    type: cascade
    stages:
      - {type: verifier, name: marked, strict: true}
      - verifier
  format: format
  brief: {type: tolerate, fallback: -1, reward: {type: python, path: "own.py:brief"}}
  runs: {type: tolerate, reward: {type: python, path: "own.py:sandbox"}}
