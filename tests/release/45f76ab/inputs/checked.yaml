{type: python, path: "own.py:SelfChecking", args: {odds: 3}}
