{type: tolerate, fallback: -1, reward: {type: python, path: "own.py:brief"}}
