"""The `Code` reward, which runs a policy's program against a row's tests.

A sample passes through these modules:

1. `formats` reads the row's tests as a `Suite`. `source_tests` analyses tests that are Python source.
2. `problem` prepares the suite once for all of the row's samples.
3. `extract` finds the program in the reply.
4. `sandbox` runs the tests on this machine, with the code in `inside/`. `sandbox_fusion` runs them on a
   server instead.
5. `problem.Results` turns the tests' outcomes into a score.

`diagnostics` holds the programs that `rl-rewards check` and `rl-rewards audit` try.
"""
