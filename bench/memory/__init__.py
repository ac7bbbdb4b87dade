"""Holds real runs to what the compiler says of their memory: `python -m bench.memory`."""
