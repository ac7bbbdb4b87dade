"""Token files as Megatron-LM, nanoGPT and llm.c write them."""

import re
import resource

import numpy as np
import pytest

from shardwright.backends.runtime.data.documents import Documents
from shardwright.backends.runtime.data.tokens import Corpus
from shardwright.ir.diagnostics import UserError
from tests.data.support import load, take, write_bare, write_index, write_llm_c, write_megatron
from tests.released import RELEASE

TOKENS = list(range(1, 10))


def stream(loader):
    return loader.corpus.read(0, loader.corpus.tokens).tolist()


@pytest.mark.parametrize("dtype", ["u1", "<u2", "<i4", "<i8"])
@pytest.mark.parametrize("name", ["v1.0", "v1.0.bin", "v1.0.idx", "v*", "*.0", "**/*.idx"])
def test_a_megatron_pair_by_any_of_its_names(tmp_path, dtype, name):
    (folder := tmp_path / "mes données [1]").mkdir()
    write_megatron(folder / "v1.0.bin", [TOKENS[:4], TOKENS[4:]], dtype)
    assert stream(load(tmp_path, path=str(folder / name))) == TOKENS


def test_formats_mix_and_a_pattern_is_sorted(tmp_path):
    write_llm_c(tmp_path / "b.bin", [4, 70_000], 20240801, 7, "<u4")
    write_llm_c(tmp_path / "a.bin", [1, 2, 3])
    write_megatron(tmp_path / "d", [[7], [8]])
    write_bare(tmp_path / "c.bin", [6])
    loader = load(tmp_path, path=str(tmp_path / "*"), vocab=70_001)
    assert stream(loader) == [1, 2, 3, 4, 70_000, 6, 7, 8]
    assert loader.description == "4 files: 8 tokens, 1 sample; 2 documents"


def test_the_fingerprint_of_released_data_is_the_same():
    fingerprint = Corpus([RELEASE / "tokens.bin"], vocab=2**16, seq_len=4).fingerprint()
    assert f'"{fingerprint}"' in (RELEASE / "run/checkpoints/step-2/checkpoint.json").read_text()


def cut(data):
    return data[:-2]


def put(offset, value):
    return lambda data: data[:offset] + value + data[offset + len(value) :]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("m.bin", cut, "has 34 bytes, but its index describes 36"),
        ("m.bin", put(8, b"\xff" * 4), "token -1 at position 2"),
        ("m.idx", cut, "the index has 80 bytes, but should have 82"),
        ("m.idx", put(0, b"TNTIDX"), "old `TNTIDX` format"),
        ("m.idx", put(0, b"X"), "does not begin as a Megatron index"),
        ("m.idx", put(9, b"\2"), "version 2"),
        ("m.idx", put(17, b"\7"), "type 7 is not an integer"),
        ("m.idx", put(18, b"\xff" * 8), "but should have"),
        ("m.idx", put(34, b"\3"), "do not lie end to end"),
        ("c.bin", cut, "has 1,040 bytes, but should have 1,042"),
        ("c.bin", put(4, b"\3"), "llm.c token file of version 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named(tmp_path, name, damage, message):
    write_megatron(tmp_path / "m", [TOKENS[:4], TOKENS[4:]], "<i4")
    write_llm_c(tmp_path / "c.bin", TOKENS)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(UserError, match=re.escape(message)) as raised:
        load(tmp_path, path=str(tmp_path / "*.bin"))
    assert name in str(raised.value)


def test_documents_by_the_index_or_by_the_token_between_them(tmp_path):
    paths = {
        write_megatron(tmp_path / "m", [[1, 9], ([3], [4, 5]), [], [6, 7, 8, 9]]): [0, 0, 1, 1],
        write_bare(tmp_path / "nano.bin", [1, 0, 3, 4, 0, 6, 7, 8, 9]): [0, 0, 1, 1],
        write_llm_c(tmp_path / "c.bin", [0, 2, 0, 4, 5, 0, 7, 8, 9]): [0, 0, 1, 1],
    }
    for path, first in paths.items():
        loader = load(tmp_path, path=path, mask_documents=True, end_of_text=0)
        assert take(loader, "documents") == [first, [0, 1, 1, 1]]
        assert take(loader, "positions") == [[0, 1, 0, 1], [0, 0, 1, 2]]
    micro = loader.batch(1)[0]
    assert micro.positions.untyped_storage().data_ptr() == micro.ids.untyped_storage().data_ptr()


def test_no_offset_wraps_in_a_huge_pair(tmp_path):
    lengths = [2**31 - 1] * 3 + [5]
    write_index(tmp_path / "m", lengths, range(5), "<u2")
    with (path := tmp_path / "m.bin").open("wb") as file:
        file.seek(2 * sum(lengths[:3]))
        file.write(bytes(np.arange(1, 6, dtype="<u2")))
    options = {"vocab": 9, "seq_len": 2, "documents": True}
    packed = Corpus([path], **options)
    assert packed.samples > 2**31
    ids, targets, begins = packed.example(sum(lengths[:3]) // 2)
    assert (ids.tolist(), targets.tolist(), begins.tolist()) == ([0, 1], [1, 2], [True, True])
    alone = Documents([path], pack=False, overlong="split", folder=tmp_path, **options)
    assert alone.sample(alone.samples - 1).tolist() == [3, 4, 5]


def test_more_shards_than_a_process_may_open_at_first(tmp_path):
    for number in range(300):
        write_bare(tmp_path / f"{number:03}.bin", [number])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert stream(load(tmp_path, path=str(tmp_path / "*.bin"))) == list(range(300))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
