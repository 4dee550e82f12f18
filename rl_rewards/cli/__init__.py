"""The `rl-rewards` command."""
