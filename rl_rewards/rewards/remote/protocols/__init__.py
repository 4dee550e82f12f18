"""The wire formats of `RemoteReward`, one a file."""
