"""Offloaded state and activations give the same answer, and fail without harm."""

import errno
import importlib
import itertools
import os
import resource
import shutil

import pytest
import torch

from shardwright.backends.runtime.checkpoint import list_checkpoints
from shardwright.backends.runtime.disk import BLOCK, Disk
from shardwright.backends.runtime.errors import DiskError
from shardwright.backends.runtime.lanes import new_buffer
from shardwright.backends.runtime.stores import DiskStore
from tests.support.oracle import assert_same, read_outcome
from tests.support.ranks import RankFailure, run_program

TIERS = ["none", "cpu", "nvme"]
ADAMW = "optimizer.name=adamw optimizer.lr=1e-2 optimizer.eps=1e-4 optimizer.weight_decay=0.1"
EVERYTHING = "optimizer=nvme params=nvme activations=nvme"


@pytest.mark.parametrize(("optimizer", "params"), list(itertools.product(TIERS, TIERS))[1:])
def test_every_pair_of_tiers_on_one_rank(family, out, optimizer, params):
    tiers = f"optimizer={optimizer} params={params}"
    family("gpt2").check(out, tiers, ADAMW, "train.grad_clip=0.5")


@pytest.mark.parametrize(
    "layout",
    [
        "dp=2 optimizer=cpu activations=cpu schedule=gpipe",
        "dp=2 zero=1 params=cpu recompute=full prefetch=0",
        "dp=2 zero=2 tp=2 sequence=true optimizer=cpu",
        f"dp=2 zero=3 pp=2 schedule=zbv prefetch=2 {EVERYTHING}",
        "dp=4 zero=3 zero_group=2 optimizer=nvme params=cpu",
        "tp=2 pp=2 sequence=true schedule=interleaved optimizer=nvme activations=cpu",
    ],
)
def test_offload_composes(family, out, layout):
    family("gpt2").check(out, layout, "optimizer.momentum=0.9")


def test_a_checkpoint_passes_between_tiers(family, tmp_path):
    case, run = family("gpt2"), tmp_path / "run"
    for step, tiers in enumerate([EVERYTHING, "dp=2 zero=3", f"tp=2 {EVERYTHING}"], start=1):
        compiled = case.compile(tmp_path / str(step), tiers, ADAMW)
        run_program(compiled.out, "--run-dir", run, "--stop-after", step)
    assert_same(read_outcome(tmp_path), case.reference(compiled.config), case.module)


def test_a_run_leaves_another_ones_data_alone_and_nothing_behind(family, out, tmp_path):
    folder = tmp_path / "shared"
    other = Disk(folder)
    store = DiskStore(other, 5000, torch.float32, new_buffer(5000))
    with store.open(slice(0, 5000), "w") as values:
        values.copy_(torch.arange(5000))
    family("llama").check(out, EVERYTHING, f"memory.offload.path={folder}")
    with store.open(slice(0, 5000), "r") as values:
        assert values.equal(torch.arange(5000.0))
    assert not any(folder.iterdir())
    other.close()


@pytest.mark.parametrize(
    "span", [slice(0, 3), slice(1000, 1030), slice(1024, 2048), slice(2990, 3000)]
)
def test_a_write_to_disk_keeps_its_neighbours(tmp_path, span):
    disk = Disk(tmp_path)
    store, expected = DiskStore(disk, 3000, torch.float32, new_buffer(3000)), torch.arange(3000.0)
    store.save(slice(0, 3000), expected, new_buffer(3000))
    store.save(span, expected[span].neg_(), new_buffer(3000).fill_(255))
    with store.open(slice(0, 3000), "r") as values:
        assert values.equal(expected)
    disk.close()


def test_a_short_read_is_an_error(tmp_path):
    disk = Disk(tmp_path)
    offset = disk.reserve(2 * BLOCK)
    os.ftruncate(disk.descriptor, BLOCK)
    with pytest.raises(DiskError, match="ends 4,096 bytes early"):
        disk.read(offset, new_buffer(BLOCK)[: 2 * BLOCK])
    disk.close()


@pytest.fixture(scope="module")
def saved_once(family, tmp_path_factory):
    """A program on disk whose run has stopped after its first step."""
    compiled = family("llama").compile(tmp_path_factory.mktemp("once") / "out", EVERYTHING, "dp=2")
    run_program(compiled.out, "--stop-after", 1)
    return compiled


def full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def in_the_second_update(damage):
    def around(train):
        optimizer = importlib.import_module("runtime.optimizer").Optimizer
        update = optimizer._update

        def damaged(self, *args):
            update(self, *args)
            if os.environ["RANK"] == "1":
                damage(self._model.tiers.disk)

        optimizer._update = damaged
        train()

    return around


def with_a_full_disk_from_the_start(train):
    if os.environ["RANK"] == "1":
        os.posix_fallocate = full
    train()


def with_no_room_for_the_checkpoint(train):
    keeper = importlib.import_module("runtime.checkpoint.keeper").Checkpoints
    save = keeper.save

    def limited(self):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        save(self)

    keeper.save = limited
    train()


@pytest.mark.parametrize(
    ("around", "message"),
    [
        (with_a_full_disk_from_the_start, "cannot grow the offload file"),
        (in_the_second_update(lambda _: setattr(os, "pwrite", full)), "No space left on device"),
        (in_the_second_update(lambda disk: os.ftruncate(disk.descriptor, 0)), "bytes early"),
        (with_no_room_for_the_checkpoint, "cannot write the checkpoint: File too large"),
    ],
)
def test_a_failing_disk_ends_the_run_and_spares_its_checkpoint(saved_once, out, around, message):
    shutil.copytree(saved_once.out, out)
    before = {f: f.read_bytes() for f in (out / "run/checkpoints").rglob("*") if f.is_file()}
    with pytest.raises(RankFailure) as failure:
        run_program(out, around=around, strict=False)
    assert failure.value.status == 1
    assert message in failure.value.output
    assert "Traceback" not in failure.value.output
    assert before == {
        f: f.read_bytes() for f in (out / "run/checkpoints").rglob("*") if f.is_file()
    }
    assert list(list_checkpoints(out / "run")) == [1]


def test_an_unwritable_folder_is_the_users_to_mend(saved_once, tmp_path):
    (tmp_path / "file").touch()
    flags = "--run-dir", tmp_path / "run", f"memory.offload.path={tmp_path / 'file/inside'}"
    with pytest.raises(RankFailure, match="cannot write to the offload folder") as failure:
        run_program(saved_once.out, *flags)
    assert failure.value.status == 2
