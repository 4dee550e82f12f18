"""What a run has been rewarding, from the files that `Log` wrote."""
