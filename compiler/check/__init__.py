"""`shardwright check`: a program trains beside the plain model, until they part.

`steps.check` is the entry. `probe` runs in each rank and pauses it three times in a step; `job`
reads from the paused ranks one tensor at a time, so nothing large is written to disk.
"""
