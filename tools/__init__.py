"""Commands for those who work on Shardwright. They are not installed with it."""
