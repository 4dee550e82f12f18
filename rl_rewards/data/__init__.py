"""Reading users' data files, and writing logs and score files."""
