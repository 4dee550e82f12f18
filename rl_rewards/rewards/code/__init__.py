"""The `Code` reward, which runs a policy's program against a row's tests.

A sample passes through these modules:

1. `formats` reads the row's tests as a `Suite`, once `stored_tests` has decoded them. If they are Python
   source, `source_tests` finds where their names come from, and `needs` what they ask of the sandbox.
2. `problem` prepares the suite, with the helpers from `prompt_code`, once for all of the row's samples.
3. `extract` finds the program in the reply.
4. `sandbox` runs the tests on this machine, with the code in `inside/`, within what `isolation` allows.
   `sandbox_fusion` runs them on a server instead. Either may ask the user's `checker`.
5. `problem.Results` turns the tests' outcomes into a score.

`diagnostics` holds the programs that `rl-rewards check` and `rl-rewards audit` try.
"""
