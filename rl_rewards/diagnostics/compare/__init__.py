"""Measuring rewards against labels, against each other, and against the scores in a run's log.

The modules follow the order of the work:

1. `reading` puts the input's samples in a `store` on disk.
2. `scoring` adds each reward's scores to the store.
3. `accuracy` and `rewardbench` measure a reward against the labels, and `agreement` against another reward.
4. `result` puts the figures together, and `tables` and `page` show them.

A reward is known by its index. The configs come first, in order, and a log's own reward comes last.
"""
