{type: python, path: "own.py:Contains", args: {odds: 2}}
