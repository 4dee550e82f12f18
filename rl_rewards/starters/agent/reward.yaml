# The environment's final state, with a little more for ending the reply before the token limit.
type: sum
parts:
  reached: {type: python, path: "thermostat.py:reached_target"}
  finished: {type: finished}
weights: {finished: 0.1}
