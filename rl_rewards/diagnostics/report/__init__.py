"""Showing what a run has been rewarding, from the files that `Log` wrote.

`reading` stores the log's numbers, `summary` turns them into curves, and `page` draws the curves.
"""
