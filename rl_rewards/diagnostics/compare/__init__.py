"""Measuring rewards against labels, against each other, and against the scores in a run's log."""
