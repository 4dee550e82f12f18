"""The rows of `rl-rewards check` for a model."""
