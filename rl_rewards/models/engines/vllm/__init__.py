"""The engine that runs a model with vLLM, in a child process.

`engine` decides what to ask and when to restart, and `process` manages the child. `worker` is the child's
program, and the only module that imports vLLM.
"""
