"""The code that runs inside the sandbox.

A sandbox has three processes:

- The fork server (`fork_server`) starts once, and forks the other two. `confine` restricts each of them.
- The test runner (`test_runner`) holds the tests. Only the test runner reports outcomes to the trainer.
- The solution process (`solution_process`) runs the policy's program and sees only the tests' inputs. Each
  sample gets a new one.

The test runner calls the program through `solution_client`, which builds on `rpc` and `values`.

These modules import only the standard library and each other, so that a fork stays cheap. The exception is
`pytest_plugin`, which is loaded only for rows that need pytest.
"""
