"""The HTTP client that every reward uses to call a server.

`Client` retries, limits the rate and chooses among `Replicas`. `Transport` makes a single attempt, and
raises a `Fault` whose class says what the caller can do about it.
"""
