"""The data's promises that need Megatron-LM itself, or large files and fresh processes."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from shardwright.compiler import cli
from tests.data.support import load, save_tokenizer, take, write_index, write_records

MEGATRON = """
import json, sys, numpy, torch
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

folder, documents = sys.argv[1], json.loads(sys.argv[2])
for dtype in ("uint16", "int32"):
    builder = IndexedDatasetBuilder(f"{folder}/{dtype}.bin", dtype=getattr(numpy, dtype))
    for sequences in documents:
        for sequence in sequences:
            builder.add_item(torch.tensor(sequence))
        builder.end_document()
    builder.finalize(f"{folder}/{dtype}.idx")

ours = IndexedDataset(f"{folder}/ours")
builder = IndexedDatasetBuilder(f"{folder}/again.bin", dtype=ours.index.dtype)
for number in range(len(ours)):
    builder.add_document(torch.tensor(ours[number].tolist()), [len(ours[number])])
builder.finalize(f"{folder}/again.idx")
print(json.dumps([ours[number].tolist() for number in range(len(ours))]))
"""


def test_megatron_and_we_read_each_others_files(tmp_path):
    python = os.environ.get("PEERS_PYTHON")
    probe = "import importlib.util as u; assert u.find_spec('megatron')"
    if not python or subprocess.run([python, "-c", probe], check=False).returncode:
        pytest.skip("PEERS_PYTHON does not name an interpreter that has megatron-core")
    tokenizer = save_tokenizer(tmp_path / "t")
    pairs = [("1 + 1 = ", "2"), ("Ça va? ", "Oui, très bien.")]
    source = write_records(tmp_path / "a.jsonl", [{"prompt": p, "completion": c} for p, c in pairs])
    assert cli.main(["data", source, f"--tokenizer={tmp_path}/t", f"--out={tmp_path}/ours"]) == 0

    documents = [[[1, 2], [3]], [[4, 5, 60_000]], [[7], [8], [9]]]
    command = [python, "-c", MEGATRON, tmp_path, json.dumps(documents)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert json.loads(output.splitlines()[-1]) == [tokenizer.encode(f"{p}{c}<e>") for p, c in pairs]
    for suffix in (".bin", ".idx"):
        ours, theirs = (tmp_path / f"{name}{suffix}" for name in ("ours", "again"))
        assert ours.read_bytes() == theirs.read_bytes()
    for dtype in ("uint16", "int32"):
        loader = load(tmp_path, path=str(tmp_path / dtype), vocab=2**16, mask_documents=True)
        assert take(loader, "targets") == [[2, 3, 4, 5], [60_000, 7, 8, 9]]
        assert take(loader, "documents") == [[0, 0, 0, 1], [0, 0, 1, 1]]


START = """
import json, sys, time, tracemalloc
from pathlib import Path
import torch
from shardwright.backends.runtime.data import Loader, open_corpus
from shardwright.backends.runtime.mesh import Mesh

mesh = Mesh({"mesh": [], "zero_group": None, "stages": [{"buckets": [], "peers": []}]},
            torch.device("cpu"))

def start(program):
    settings = json.loads((program / "settings.json").read_text())
    loader = Loader(mesh, open_corpus(program, settings, 9), settings)
    loader.corpus.fingerprint()
    return loader, loader.batch(1)

def resident():
    return 4096 * int(Path("/proc/self/statm").read_text().split()[1])

start(Path(sys.argv[1]))
for program in map(Path, sys.argv[1:]):
    seconds = []
    for _ in range(7):
        began = time.process_time()
        start(program)
        seconds.append(time.process_time() - began)
    before = resident()
    tracemalloc.start()
    loader = start(program)[0]
    allocated = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    began = time.process_time()
    for step in range(100):
        loader.advance()
        loader.batch(step)
    each = (time.process_time() - began) / 800
    print(json.dumps([min(seconds), allocated, resident() - before, each]))
    del loader
"""


def test_ten_times_the_corpus_takes_no_more_to_start(tmp_path):
    """`-s` prints the seconds and the bytes allocated up to the first shuffled batch, then the
    growth in resident bytes after 100 more, and the seconds for each of their samples.
    """
    cases = {"packed": {"mask_documents": True}, "unpacked": {"pack": False, "overlong": "drop"}}
    programs = {}
    for documents in (10**6, 10**7):
        prefix = tmp_path / f"d{documents}"
        write_index(prefix, np.full(documents, 1000), np.arange(documents + 1), "<u2")
        with prefix.with_suffix(".bin").open("wb") as file:
            file.truncate(2000 * documents)
        for name, settings in cases.items():
            (folder := tmp_path / f"{name}-{documents}").mkdir()
            loader = load(folder, path=str(prefix), seq_len=1024, batch=8, shuffle=True, **settings)
            (program := folder / "program").mkdir(exist_ok=True)
            (program / "settings.json").write_text(json.dumps(loader.settings))
            programs[name, documents] = program
    command = [sys.executable, "-c", START, *programs.values()]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    figures = dict(zip(programs, map(json.loads, output.splitlines()), strict=True))
    print(*figures.items(), sep="\n")
    for name in cases:
        (seconds, allocated, resident, _), (more_seconds, more_allocated, more_resident, _) = (
            figures[name, documents] for documents in (10**6, 10**7)
        )
        assert more_allocated < 1.1 * allocated
        assert more_resident < resident + 2**23
        assert more_seconds < 3 * seconds
