"""Each check of the Program verifier, shown by one broken program."""

from itertools import zip_longest

import pytest

from shardwright.ir.diagnostics import VerificationError
from shardwright.ir.text import parse_ir
from shardwright.ir.verify.program import verify_program
from tests.ir.programs import PIPELINE, TIED, chain, data_parallel, edit


def verify(text, *changes):
    verify_program(parse_ir(edit(text, *changes)))


def rejection(text, *changes):
    with pytest.raises(VerificationError) as caught:
        verify(text, *changes)
    return str(caught.value)


def before(old, new):
    return old, f"{new}\n{old}"


def drop(old):
    return old, ""


def double(old):
    return before(old, old)


def swap(first, second):
    return (first, "<first>"), (second, first), ("<first>", second)


def cases(*rows):
    return [pytest.param(*row, id=row[-1]) for row in rows]


@pytest.mark.parametrize(
    "text",
    [PIPELINE, TIED, *map(data_parallel, range(4))],
    ids=["pipeline", "tied", "zero0", "zero1", "zero2", "zero3"],
)
def test_correct_programs_pass(text):
    verify(text)


FORWARD_0 = "routine(forward, 0) { sweep(range(0, 2)) { compute(forward) } }"
FIRST_SEND = "start_exchange(1, sends=(forward(0, 0),))"
LAST_SEND = "start_exchange(0, sends=(backward(0, 1),))"


@pytest.mark.parametrize(
    ("change", "message"),
    cases(
        (("pp=2", "pp=3"), "pp=3, but there are 2 stages"),
        (("micro_batches 2", "micro_batches 0"), "cannot have 0 micro-batches"),
        (("backward(%dx:", "weight_grad(%dx:"), "`embed` has no backward phase"),
        (before(FORWARD_0, "routine(forward, 1) {}"), "chunk 1 is on 2 stages"),
        (before(FORWARD_0, "routine(forward, 2) {}"), "chunk 2, which the graph lacks"),
        (double(FORWARD_0), "the routine is defined twice"),
        (("range(0, 2)", "range(0, 3)"), "not consecutive calls of chunk 0"),
        (("run(forward, 0, 1)", "run(forward, 1, 1)"), "no such routine"),
        (("run(forward, 0, 1)", "run(forward, 0, 2)"), "a step has 2 micro-batches"),
        (drop("update()  // on 0"), "stage 0 must have one update"),
        (before(LAST_SEND, "update()"), "stage 1 must have one update"),
        (before(LAST_SEND, "sum_copies(tp)"), "the stage has no buckets"),
        (before(LAST_SEND, "sum_tied(table, (0, 1))"), "stages=(0, 1)): the stage has no such"),
        (before("compute(backward)\n", "take_grads(0)"), "(bucket=0): the stage has no such"),
        (double("run(forward, 0, 1)"), "it has already run"),
        (("range(0, 2)", "range(1, -1, -1)"), "compute(forward, call=0, micro_batch=0) has not"),
        (("range(1, -1, -1)", "range(0, 2)"), "compute(backward, call=1, micro_batch=0) has not"),
        (drop("run(forward, 1, 1)"), "compute(forward, call=2, micro_batch=1) has not"),
        (drop("run(backward, 0, 1)"), "compute(backward, call=1, micro_batch=1) has not"),
        (drop("run(weight_grad, 0, 1)"), "update(): compute(weight_grad, call=1, micro_batch=1)"),
        (("range(1, 2)", "range(0, 2)"), "block has no such phase"),
        (drop("run(forward, 0, 0)"), "),)): compute(forward, call=1, micro_batch=0) has not"),
        (drop("wait_exchange(1)  // the second"), "no awaited receive has brought its input"),
        (drop("wait_exchange(1)  // the first"), "a batch with stage 1 is still in flight"),
        (drop("wait_exchange(0)  // the last"), "is never awaited"),
        (double("wait_exchange(0)  // the last"), "no batch with stage 0 is in flight"),
        (before(FIRST_SEND, "start_exchange(1)"), "the batch is empty"),
        (before(FIRST_SEND, f"{FIRST_SEND}\nwait_exchange(1)"), "is transferred twice"),
        ((LAST_SEND, LAST_SEND.replace("(0, s", "(1, s")), "goes from stage 1 to stage 0"),
        ((LAST_SEND, LAST_SEND.replace("(0, 1)", "(1, 1)")), "no message backward(cut=1"),
        ((LAST_SEND, LAST_SEND.replace("(0, 1)", "(0, 2)")), "no message backward(cut=0"),
        (drop(f"{LAST_SEND}\n    wait_exchange(0)"), "does not mirror it, but issues nothing"),
    ),
)
def test_a_broken_pipeline_is_rejected(change, message):
    assert message in rejection(PIPELINE, change)


def test_facing_sends_are_rejected():
    both = "start_exchange(0, sends=(backward(0, 0),), receives=(forward(0, 1),))"
    apart = both.replace(", receives", ")\nwait_exchange(0)\nstart_exchange(0, receives")
    assert "stage 1 does not mirror it, but issues start_exchange" in rejection(
        PIPELINE, (both, apart)
    )


def test_a_cut_without_gradients_has_no_backward_message():
    frozen = (
        ("call a: layer", "call a: frozen"),
        before("mesh", "block frozen {\nforward(%x: f32[2,4]) { return %x }\nbackward {}\n}"),
        ("range(1, 2)", "range(0)"),
    )
    assert "no message backward(cut=0" in rejection(PIPELINE, *frozen)
    verify(
        PIPELINE,
        *frozen,
        drop(", receives=(backward(0, 0),)"),
        drop("sends=(backward(0, 0),), "),
        drop("start_exchange(1, receives=(backward(0, 1),))"),
        drop("wait_exchange(1)  // the third"),
        drop(f"{LAST_SEND}\n    wait_exchange(0)"),
    )


def test_a_deadlock_is_reported_with_its_cycle():
    early = "sum_tied(tied, (0, 1))  // on 1"
    assert rejection(TIED, drop(early), before(LAST_SEND, early)).splitlines() == [
        "the stages can deadlock:",
        (
            "  stage 0 waits for stage 1 at "
            "start_exchange(peer=1, receives=(backward(cut=0, micro_batch=1),))"
        ),
        "  stage 1 waits for stage 0 at sum_tied(tied, stages=(0, 1))",
    ]


def exchange(peer, direction, message):
    return f"start_exchange({peer}, {direction}=({message},))\nwait_exchange({peer})"


def test_chunks_on_one_stage_need_no_message_but_keep_their_order():
    runs = [
        "run(forward, 0, 0)",
        "run(forward, 1, 0)",
        "run(backward, 1, 0)",
        "run(backward, 0, 0)",
    ]
    text = chain([0, 0], [runs])
    verify(text)
    assert "compute(forward, call=0, micro_batch=0) has not" in rejection(text, *swap(*runs[:2]))
    assert "compute(backward, call=1, micro_batch=0) has not" in rejection(text, *swap(*runs[2:]))
    assert "no message" in rejection(text, before(runs[1], exchange(0, "sends", "forward(0, 0)")))


def test_a_receive_posted_too_early_closes_a_cycle_through_a_ring():
    owners = [0, 1, 2, 0]
    steps = [[], [], []]
    for phase, chunks in ("forward", [0, 1, 2, 3]), ("backward", [3, 2, 1, 0]):
        for chunk, following in zip_longest(chunks, chunks[1:]):
            steps[owners[chunk]].append(f"run({phase}, {chunk}, 0)")
            if following is not None:
                message = f"{phase}({min(chunk, following)}, 0)"
                steps[owners[chunk]].append(exchange(owners[following], "sends", message))
                steps[owners[following]].append(exchange(owners[chunk], "receives", message))
    text = chain(owners, steps)
    verify(text)

    receive = exchange(2, "receives", "forward(2, 0)")
    report = rejection(text, drop(receive), before("run(forward, 0, 0)", receive))
    assert [line.split(" at ")[0].strip() for line in report.splitlines()[1:]] == [
        "stage 0 waits for stage 2",
        "stage 2 waits for stage 1",
        "stage 1 waits for stage 0",
    ]


TIE_0, TIE_1 = (f"sum_tied(tied, (0, 1))  // on {stage}" for stage in range(2))


@pytest.mark.parametrize(
    ("changes", "message"),
    cases(
        ([drop("bucket head {}")], "begin with those of its calls, ['head']"),
        ([("{ a.scale }", "{}")], "uses `a.scale`, which is in no bucket"),
        ([("embed {}", "embed { a.scale }")], "already holds `a.scale`"),
        ([("embed {}", "embed { ghost }")], "`ghost` is not a parameter"),
        ([("embed {}", "embed zero=1 {}")], "no ZeRO 1 with dp=1"),
        ([("{ table }  // 1", "{ table\na.scale }")], "laid out differently on stages 0 and 1"),
        ([("head {}", "head { a.scale }")], "its gradients are never summed"),
        ([("trainable a.", "frozen a.")], "`a.scale`, which is not trainable"),
        ([before(TIE_0, "start_all_reduce(a)")], "with dp=1 there is nothing"),
        ([drop(TIE_0), drop(TIE_1)], "update(): the stage still owes sum_tied(tied"),
        ([double(TIE_0), double(TIE_1)], "1)): this sum is not owed"),
        ([(TIE_0, "sum_tied(tied, (0,))")], "(0,)): this sum is not owed"),
        ([drop(TIE_1), before("run(backward, 1, 1)", TIE_1)], "`tied` are already summed"),
        ([("scale = table", "scale = table2"), ("head {}", "head { table2 }"), drop(TIE_1),
          before("mesh", "trainable table2: f32[4]")], "stage 1 never issues it"),
        ([drop("sum_copies(tp)")], "still owes sum_copies(tp)"),
        ([double("sum_copies(tp)")], "sum_copies(tp): this sum is not owed"),
        ([before(TIE_1, "sum_copies(tp)")], "stage 1, at sum_copies(tp): this sum is not owed"),
    ),
)  # fmt: skip
def test_broken_buckets_and_sums_are_rejected(changes, message):
    assert message in rejection(TIED, *changes)


START, WAIT = "start_all_reduce(0, last)", "wait_all_reduce(0, last)"
GATHER = "start_all_gather(a)\nwait_all_gather(a)"
SCATTER = "start_reduce_scatter(0)\nwait_reduce_scatter(0)"


@pytest.mark.parametrize(
    ("zero", "changes", "message"),
    cases(
        (0, [drop(START), drop(WAIT)], "sum_copies(tp): the gradients of bucket `a` are not red"),
        (0, [drop(WAIT)], "sum_copies(tp): the gradients of bucket `a` are in flight"),
        (0, [drop(START)], "wait_all_reduce(a): the gradients of bucket `a` are whole"),
        (0, [before(WAIT, f"{WAIT}\n{START}")], "start_all_reduce(a): the gradients of bucket"),
        (0, [(START, "start_all_reduce(0)"), (WAIT, "wait_all_reduce(0)")], "already reduced"),
        (0, swap("compute(weight_grad)", START), "=1): the gradients of bucket `a` are in flight"),
        (0, [(START, "start_reduce_scatter(0, last)")], "ZeRO 0 has no start_reduce_scatter"),
        (0, [before("update()", "start_all_reduce(idle)")], "no call uses the bucket"),
        (0, [before("update()", "start_all_reduce(a, last)")], "only a routine can choose"),
        (0, [(START, "start_all_reduce(b)")], "the stage has no such bucket"),
        (0, [("a zero=0", "a zero=4")], "no ZeRO 4"),
        (1, [drop(GATHER)], "call=0, micro_batch=0): the weights of bucket `a` are only a slice"),
        (1, [drop("wait_all_gather(a)")], "the weights of bucket `a` are in flight"),
        (1, [double(GATHER)], "start_all_gather(a): the weights of bucket `a` are whole"),
        (2, [before("update()", "release_weights(a)")], "ZeRO 2 has no release_weights"),
        (2, [drop("take_grads(0)")], "the gradients of bucket `a` are only a slice"),
        (2, [drop(SCATTER)], "take_grads(a): the gradients of bucket `a` are whole"),
        (2, [before("sum_copies(tp)", "take_grads(a)")], "are left taken"),
        (3, [drop(GATHER)], "compute(backward, call=0, micro_batch=0): the weights"),
        (3, swap("compute(forward)", "release_weights(0)"), "compute(forward, call=0"),
        (3, [before("update()", GATHER)], "update(): the weights of bucket `a` are not released"),
        (
            3,
            [before("update()", "start_all_gather(a)")],
            "update(): the weights of bucket `a` are in",
        ),
    ),
)
def test_a_broken_bucket_lifecycle_is_rejected(zero, changes, message):
    assert message in rejection(data_parallel(zero), *changes)


def test_a_frozen_bucket_is_gathered_but_never_reduced():
    frozen = ("trainable a.", "frozen a."), drop("accumulate('scale', %dw)")
    text = edit(data_parallel(3), *frozen, drop("sum_copies(tp)"))
    verify(text)
    assert "only a slice" in rejection(text, drop(GATHER))
    assert "nothing to move" in rejection(text, before("update()", "take_grads(a)"))


def test_buffers_are_always_there_and_may_be_in_several_buckets():
    verify(
        data_parallel(3),
        ("weight scale }", "weight scale\nweight mask = mask }"),
        before("accumulate('scale'", "%mask: bool[4] = weight('mask')"),
        ("{ unused }", "{ unused\nmask }"),
    )
