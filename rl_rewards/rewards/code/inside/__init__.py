"""The code that runs inside the sandbox.

A sandbox has three processes:

- The fork server (`fork_server`) starts once, and forks the other two. `confine` restricts each of them.
- The test runner (`test_runner`) holds the tests. Only the test runner reports outcomes to the trainer.
- The solution process (`solution_process`) runs the policy's program and sees only the tests' inputs. Each
  sample gets a new one.

The test runner calls the program through `solution_client`. The package `bridge` makes the two processes
behave as one, and `answers` compares a program's answer with the expected one.

A fork must stay cheap, so these modules import only the standard library and each other. The exceptions are
loaded when a row needs them: `pytest_plugin`, `bridge.numpy_copies` and `bridge.pandas_copies`.

A test may patch any function of the standard library. So these modules take functions with `from`, which
keeps the real ones.
"""
