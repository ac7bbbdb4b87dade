"""Which samples the settings make of the tokens, and in which order."""

import itertools
import re
from collections import Counter

import numpy as np
import pytest

from shardwright.backends.runtime.data import count_steps, documents
from shardwright.ir.diagnostics import UserError
from tests.data.support import load, take, write_bare, write_megatron


@pytest.mark.parametrize("overlong", ["split", "truncate", "drop"])
@pytest.mark.parametrize("pack", [True, False])
def test_pack_and_overlong(tmp_path, monkeypatch, pack, overlong):
    monkeypatch.setattr(documents, "BLOCK", 2)
    numbers = itertools.count(1)
    lengths = [*np.random.default_rng(0).integers(12, size=150), 5, 6, 9, 9, 9, 9, 1, 2]
    texts = [list(itertools.islice(numbers, length)) for length in lengths]
    paths = [
        write_megatron(tmp_path / "a", texts[:141]),
        write_megatron(tmp_path / "b", texts[141:]),
    ]
    loader = load(tmp_path, path=paths, pack=pack, overlong=overlong, mask_documents=True)

    kept = [t[:5] if overlong == "truncate" else t for t in texts]
    kept = [t for t in kept if overlong != "drop" or len(t) <= 5]
    runs = [list(itertools.chain(*kept))] if pack else kept
    samples = [run[n : n + 5] for run in runs for n in range(0, len(run) - (4 if pack else 1), 4)]
    assert take(loader, "ids") == [(s[:-1] + [0] * 4)[:4] for s in samples]
    assert take(loader, "targets") == [(s[1:] + [-100] * 4)[:4] for s in samples]
    firsts = {text[0] for text in texts if text}
    for sample, row in zip(samples, take(loader, "documents"), strict=True):
        begins = [token in firsts for token in sample[1:-1]]
        assert row[: len(sample) - 1] == list(itertools.accumulate(begins, initial=0))
    assert f"158 documents, {sum(n > 5 for n in lengths)} longer than a" in loader.description


def test_a_launch_reads_the_compilers_table_and_not_the_whole_index(tmp_path, monkeypatch):
    path = write_megatron(tmp_path / "a", [[1, 2, 3], [4, 5]])
    load(tmp_path, path=path, pack=False)
    monkeypatch.delattr(documents, "document_lengths")
    assert take(load(tmp_path, path=path, pack=False), "ids") == [[1, 2, 0, 0], [4, 0, 0, 0]]


@pytest.fixture
def three(tmp_path):
    """Sources of 10, 20 and 30 samples of one token, which the hundreds tell apart."""
    return [write_bare(tmp_path / f"{n}.bin", range(100 * n, 110 * n + 1)) for n in (1, 2, 3)]


def test_a_blend_keeps_its_proportions_at_every_point(tmp_path, three):
    def order(seed, weights=(0.5, 0.3, 0.2)):
        options = {"path": three, "weights": list(weights), "shuffle": True, "seed": seed}
        loader = load(tmp_path, seq_len=1, **options)
        assert count_steps({"epochs": 2, "global_batch": 4}, loader.corpus) == 30
        return [first for (first,) in take(loader, "ids", 200)], loader.corpus.fingerprint()

    firsts, fingerprint = order(0)
    for length in range(1, 201):
        taken = Counter(first // 100 for first in firsts[:length])
        assert all(abs(taken[n] - w * length) <= 1 for n, w in ((1, 0.5), (2, 0.3), (3, 0.2)))
    small = [first for first in firsts if first < 200]
    assert sorted(small[:10]) == sorted(small[10:20]) == list(range(100, 110))
    assert small[:10] != small[10:20]
    assert order(0, (50, 30, 20)) == (firsts, fingerprint)
    assert order(1)[0] != firsts and order(0, (1, 1, 1))[1] != fingerprint


def held_out(loader):
    batches = list(loader.held_out())
    targets = [target for batch in batches for (target,) in batch[0].targets.tolist()]
    assert sum(batch.tokens for batch in batches) == sum(target != -100 for target in targets)
    return targets


def test_a_fraction_of_each_source_is_held_out_and_never_trained_on(tmp_path, three):
    options = {"path": three, "weights": [1, 2, 3], "shuffle": True, "seq_len": 1, "batch": 4}
    loader = load(tmp_path, evaluation={"fraction": 0.1}, **options)
    tails = [110, 219, 220, 328, 329, 330]
    assert sorted(held_out(loader)) == [-100, -100, *tails]
    assert held_out(loader) == held_out(loader) and loader.position == 0
    trained = {target for (target,) in take(loader, "targets")}
    assert len(trained) == 54 and trained.isdisjoint(tails)
    assert loader.description.endswith("54 samples; blended 16.7%, 33.3%, 50%; 6 samples held out")


def test_held_out_text_is_tokenised_and_cut_to_its_batches(tmp_path, three):
    (tmp_path / "valid.txt").write_text("abcdefgh")
    evaluation = {"path": str(tmp_path / "valid.txt"), "batches": 2}
    loader = load(tmp_path, path=three, seq_len=1, batch=2, evaluation=evaluation)
    assert bytes(held_out(loader)) == b"bcde"
    assert not load(tmp_path, path=three).has_held_out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": [1, 2]}, "2 weights for 3 paths"),
        ({"path": ["/0.7", "/a"]}, "their weights under `data.weights`"),
        ({"path": "/no such folder/*.bin"}, "no file matches"),
        ({"pack": False}, "data.pack=false needs a list of documents"),
        ({"overlong": "drop"}, "data.overlong=drop needs a list of documents"),
        ({"mask_documents": True}, "set data.end_of_text"),
        ({"end_of_text": 0}, "has no effect"),
        ({"field": "body"}, "has no effect"),
        ({"dataset": {"_target_": "a.B"}}, "both name the data"),
        ({"evaluation": {"fraction": 0.99}}, "leaves none of 15 samples"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_that_the_data_cannot_honour(tmp_path, three, settings, message):
    with pytest.raises(UserError) as raised:
        load(tmp_path, **{"path": three, **settings})
    assert re.search(re.escape(message), str(raised.value))
