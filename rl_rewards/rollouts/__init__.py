"""What the server and the adapters share: from a trainer's rollouts to samples, and back to numbers."""
