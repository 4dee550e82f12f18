# Programs against the row's own tests, in a sandbox. `rl-rewards check` proves its guards.
type: code
timeout: 6    # CPU seconds for one test
memory: 2GiB
