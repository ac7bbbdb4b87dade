"""A CPU backend that fails wherever NCCL could hang, reject a call or corrupt data.

In each rank, `StrictBackend` replaces the functions of `torch.distributed`. A call is checked,
announced to the `Referee` in the parent process, and blocks until all its participants have
announced the same one. That is NCCL's worst case, and since the referee sees every wait, it knows
a deadlock the moment it forms. Gloo then moves the data, on private copies.
"""

from tests.support.strict.backend import StrictBackend
from tests.support.strict.operation import Operation, Violation
from tests.support.strict.referee import Referee

__all__ = ["Operation", "Referee", "StrictBackend", "Violation"]
