"""The code that runs inside `ReasoningGym`'s sandbox. It imports nothing of rl_rewards but `code.inside`.

`server` forks one confined process, in which `scoring` calls the library's scorers. `rules` holds what an
answer must satisfy before a scorer sees it, and `expressions` the mathematics that a scorer may evaluate.

An evaluated answer would share that process with the scorer and the gold answer, where no sandbox could keep
it from forging its verdict. So the rules keep verdicts honest, by letting no code through. The sandbox bounds
time and memory, and protects the machine if a rule has a gap.
"""
