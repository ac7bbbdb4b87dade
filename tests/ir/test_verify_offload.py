"""The verifier's checks of offload and of ZeRO groups, each shown by one broken program."""

import pytest

from tests.ir.programs import data_parallel, edit
from tests.ir.test_verify_program import before, cases, double, drop, rejection, swap, verify

OFFLOADED = edit(
    data_parallel(3),
    ("dp=2", "dp=4"),
    ("bucket a zero=3", "bucket a zero=3 group=2 params=cpu optimizer=nvme"),
    before("start_all_gather(0)", "start_load(0)\nwait_load(0)"),
    before("start_all_gather(a)", "start_load(a)\nwait_load(a)\nstart_reload(a)\nwait_reload(a)"),
    before("release_weights(0)", "start_offload(a)\nwait_offload(a)"),
    ("wait_reduce_scatter(0)", "wait_reduce_scatter(0)\nstart_unload(0)\nwait_unload(0)"),
    before("sum_copies(tp)", "sum_replicas()"),
)


def test_the_correct_program_passes():
    verify(OFFLOADED)


@pytest.mark.parametrize(
    ("changes", "message"),
    cases(
        ([drop("start_load(0)")], "wait_load(a): the weights of bucket `a` are offloaded"),
        ([drop("wait_load(0)")], "the weights of bucket `a` are on their way to the device"),
        ([before("update()", "start_load(a)")], "update(): the weights of bucket `a` are on their"),
        ([(" params=cpu", "")], "start_load(a): that part of the bucket is not offloaded"),
        ([drop("wait_unload(0)")], "the gradients of bucket `a` are on their way from the device"),
        (swap("wait_reduce_scatter(0)", "start_unload(0)"), "start_unload(a): the gradients"),
        ([drop("start_unload(0)"), drop("wait_unload(0)")], "are already reduced"),
        ([drop("sum_replicas()")], "update(): the stage still owes sum_replicas()"),
        ([double("sum_replicas()")], "sum_replicas(): this sum is not owed"),
        ([(" group=2", "")], "this sum is not owed; the stage still owes sum_copies(tp)"),
        ([("group=2", "group=3")], "it cannot be sliced in groups of 3 of 4"),
        ([("bucket idle", "bucket idle beside=b")], "its owner `b` is no call of the stage"),
        ([drop("wait_offload(a)")], "the activations of `a` are on their way from the device"),
        ([drop("wait_reload(a)")], "the activations of `a` are on their way to the device"),
        ([drop("start_reload(a)"), drop("wait_reload(a)")], "the activations of `a` are offloaded"),
        (swap("compute(forward)", "start_offload(a)"), "the activations of `a` are not saved"),
        ([("start_reload(a)", "start_reload(a, nvme)")], "other activations are offloaded to cpu"),
        ([("start_offload(a)", "start_offload(a, none)")], "cannot be offloaded to the device"),
    ),
)
def test_a_broken_transfer_or_sum_is_rejected(changes, message):
    assert message in rejection(OFFLOADED, *changes)
