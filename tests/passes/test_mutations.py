"""One communication of a compiled Program is damaged. The verifier objects, or no harm is done."""

import functools
import os
import random
import re
import shutil
from dataclasses import replace

import pytest

from shardwright.backends.pytorch.blocks import emit_blocks
from shardwright.backends.pytorch.stages import emit_stages
from shardwright.ir.builder import substitute
from shardwright.ir.diagnostics import VerificationError
from shardwright.ir.graph import Value
from shardwright.ir.operators import COLLECTIVES
from shardwright.ir.program import (
    BucketOp,
    Routine,
    SavedOp,
    StartExchange,
    Sum,
    SumCopies,
    SumReplicas,
    SumTied,
    Sweep,
    WaitExchange,
)
from shardwright.ir.unroll import unroll
from shardwright.ir.verify import verify
from shardwright.ir.verify.program import verify_program
from tests.support.oracle import assert_same, read_outcome
from tests.support.ranks import run_program

LAYOUTS = [
    "dp=2 pp=2 zero=3 schedule=zbv",
    "dp=2 pp=2 zero=1 schedule=zero_bubble",
    "tp=2 pp=2 sequence=true schedule=interleaved",
    "dp=2 zero=3 optimizer=cpu params=cpu activations=cpu",
]
UNSWAPPED = [
    "dp=2 pp=3 zero=0",
    "dp=2 pp=2 zero=2 schedule=gpipe",
    "dp=4 pp=2 zero=3 zero_group=2 micro_batch=1",
    "dp=4 zero=1 zero_group=2 micro_batch=1 optimizer=nvme",
    "pp=2 schedule=zero_bubble optimizer=cpu params=nvme activations=cpu",
]
MUTATIONS = ["drop", "double", "swap", "resize"]
RUNS = int(os.environ.get("MUTANT_RUNS", "1"))
"""How many of the swaps that the verifier accepts are run, for each layout."""
COMMUNICATION = StartExchange | WaitExchange | BucketOp | SavedOp | Sum


@pytest.fixture(scope="module")
def case(family):
    return family("gpt2", n_layer=2)


@pytest.fixture(scope="module")
def compiled(case, tmp_path_factory):
    @functools.cache
    def make(layout):
        return case.compile(tmp_path_factory.mktemp("valid") / "out", layout, "train.steps=2")

    return make


def put(items, place, *new):
    return (*items[:place], *new, *items[place + 1 :])


def resized(item, stage):
    """The instruction, moving more, less or other data than it should, or to another place."""
    if isinstance(item, SavedOp):
        yield replace(item, tier="nvme")
    match item:
        case StartExchange(peer, sends, receives):
            yield StartExchange(peer, sends[1:], receives[bool(not sends) :])
            yield StartExchange(peer, sends * 2, receives * 2)
        case BucketOp(bucket=int(offset)):
            yield replace(item, bucket=offset + 1)
        case BucketOp(bucket=name):
            yield replace(item, bucket=next(b.name for b in stage.buckets if b.name != name))
        case SavedOp(call=int(offset)):
            yield replace(item, call=offset + 1)
        case SavedOp(call=name):
            yield replace(item, call=next(b.name for b in stage.buckets if b.name != name))
        case SumTied(bucket, stages):
            yield SumTied(bucket, stages[1:])
        case SumCopies() | SumReplicas():
            yield SumCopies("pp")


def mutated(items, mutation, stage):
    """Every way to damage one communication among `items`, or in the loops among them."""
    for place, item in enumerate(items):
        if isinstance(item, Routine | Sweep):
            for body in mutated(item.body, mutation, stage):
                yield put(items, place, replace(item, body=body))
        if mutation == "swap":
            pair = items[place : place + 2]
            if len(pair) == 2 and any(isinstance(each, COMMUNICATION) for each in pair):
                yield (*items[:place], *pair[::-1], *items[place + 2 :])
        elif mutation == "resize":
            yield from (put(items, place, other) for other in resized(item, stage))
        elif isinstance(item, COMMUNICATION):
            yield put(items, place, *[item] * (2 if mutation == "double" else 0))


def program_mutants(program, mutation):
    for index, stage in enumerate(program.stages):
        original = list(unroll(program, stage))
        for field in ("step", "routines"):
            for items in mutated(getattr(stage, field), mutation, stage):
                changed = replace(stage, **{field: items})
                if list(unroll(program, changed)) != original:  # Some sites are always skipped.
                    yield replace(program, stages=put(program.stages, index, changed))


def mutated_phases(block, phase, place, mutation):
    ops = block.phases[phase].ops
    op, mapping = ops[place], {}
    if mutation == "swap":
        ops = (*ops[:place], *ops[place : place + 2][::-1], *ops[place + 2 :])
    elif mutation == "drop":
        ops, mapping = put(ops, place), {op.result: op.operands[0]}
    elif mutation == "double":
        once = Value(op.result.type)
        ops = put(ops, place, replace(op, results=(once,)), op.on([once]))
    else:
        *shape, width = op.result.shape
        wider = Value(replace(op.result.type, shape=(*shape, width + 1)))
        ops, mapping = put(ops, place, replace(op, results=(wider,))), {op.result: wider}
    return {
        name: replace(
            region,
            ops=tuple(substitute(op, mapping) for op in (ops if name == phase else region.ops)),
            outputs=tuple(mapping.get(value, value) for value in region.outputs),
        )
        for name, region in block.phases.items()
    }


def block_mutants(program, mutation):
    graph = program.graph
    for name, block in graph.blocks.items():
        for phase, region in block.phases.items():
            for place, op in enumerate(region.ops):
                if op.kind in COLLECTIVES and (mutation != "swap" or op is not region.ops[-1]):
                    changed = replace(block, phases=mutated_phases(block, phase, place, mutation))
                    blocks = {**graph.blocks, name: changed}
                    yield replace(program, graph=replace(graph, blocks=blocks))


def is_accepted(check, program):
    try:
        check(program)
    except VerificationError:
        return False
    return True


def assert_harmless(case, valid, mutant, out):
    shutil.copytree(valid.out, out)
    for path, text in {
        "blocks.py": emit_blocks(mutant.graph, False),
        **emit_stages(mutant),
    }.items():
        (out / path).write_text(text)
    run_program(out)
    assert_same(read_outcome(out), case.reference(valid.config), case.module)


@pytest.mark.parametrize("layout", [*LAYOUTS, *UNSWAPPED])
@pytest.mark.parametrize("mutation", ["drop", "double", "resize"])
def test_every_lost_doubled_or_resized_instruction_is_caught(compiled, layout, mutation):
    mutants = list(program_mutants(compiled(layout).lowered.program, mutation))
    assert len(mutants) > 10
    assert not any(is_accepted(verify_program, mutant) for mutant in mutants)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_swapped_instruction_is_caught_or_harmless(case, compiled, tmp_path, layout):
    valid = compiled(layout)
    mutants = list(program_mutants(valid.lowered.program, "swap"))
    accepted = [mutant for mutant in mutants if is_accepted(verify_program, mutant)]
    assert 0 < len(accepted) < len(mutants)
    for number, mutant in enumerate(random.Random(0).sample(accepted, min(RUNS, len(accepted)))):
        assert_harmless(case, valid, mutant, tmp_path / str(number))


@pytest.mark.parametrize("layout", ["tp=2 schedule=zero_bubble", "tp=2 sequence=true"])
@pytest.mark.parametrize("mutation", MUTATIONS)
def test_a_damaged_collective_in_a_block_is_caught_or_harmless(
    case, compiled, tmp_path, layout, mutation
):
    valid = compiled(layout)
    mutants = list(block_mutants(valid.lowered.program, mutation))
    accepted = [mutant for mutant in mutants if is_accepted(verify, mutant)]
    assert len(mutants) > 5
    assert mutation == "swap" or not accepted
    for number, mutant in enumerate(random.Random(0).sample(accepted, min(RUNS, len(accepted)))):
        assert_harmless(case, valid, mutant, tmp_path / str(number))


def test_a_deadlock_is_reported_with_its_cycle(net, out):
    program = net("Stack").compile(out, "pp=3 schedule=interleaved").lowered.program
    stage = program.stages[0]
    # Stage 0 posts its first receive from the ring before it has sent anything into it.
    early = next(item for item in stage.step if isinstance(item, StartExchange) and item.peer == 2)
    assert not early.sends
    step = list(stage.step)
    step.remove(early)
    step.remove(WaitExchange(2))
    stage = replace(stage, step=(early, WaitExchange(2), *step))
    with pytest.raises(VerificationError, match="can deadlock") as raised:
        verify(replace(program, stages=put(program.stages, 0, stage)))
    cycle = re.findall(r"stage (\d) waits for stage (\d) at", str(raised.value))
    assert cycle == [("0", "2"), ("2", "1"), ("1", "0")]
