"""Looking at a reward before a run, and at its logs after."""
