"""From the user's files to each rank's micro-batches."""

import gzip
import re

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from shardwright.backends.runtime.data import Loader, count_steps, permute
from shardwright.backends.runtime.data.tokens import Corpus
from shardwright.backends.runtime.mesh import Axis
from shardwright.compiler import text
from shardwright.compiler.config.schema import Config, DataConfig, TrainConfig
from shardwright.compiler.data import prepare_data
from shardwright.ir.diagnostics import UserError
from tests.data.support import OneRank

TEXT = "Früh übt sich,\nwer ein  Meister\n\n werden will \u2603\n" * 20


@pytest.fixture
def prepare(tmp_path):
    """Write the files, prepare them, and return the result with all its tokens."""

    def run(files, *, vocab=256, tokenizer=None):
        for name, content in files.items():
            if content is not None:
                (tmp_path / name).write_bytes(content)
        paths = [str(tmp_path / name) for name in files]
        config = Config(data=DataConfig(path=paths or None), train=TrainConfig(seq_len=8))
        scratch = tmp_path / "scratch"
        data = prepare_data(config, vocab=vocab, model_tokenizer=tokenizer, scratch=scratch)
        corpus = Corpus([scratch / name for name in data.entry["files"]], vocab=vocab, seq_len=8)
        return data, corpus.read(0, corpus.tokens).tolist()

    return run


def uint16(values):
    return np.array(values, dtype="<u2").tobytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_gives_the_same_bytes_however_it_was_saved(prepare, monkeypatch, encoding, newline):
    monkeypatch.setattr(text, "BLOCK_BYTES", 7)
    _, tokens = prepare({"a.txt": TEXT.replace("\n", newline).encode(encoding)})
    assert bytes(tokens) == TEXT.encode()


def test_streaming_gives_the_tokens_of_the_whole_text(prepare, monkeypatch, tmp_path):
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.train_from_iterator(
        [TEXT], trainers.BpeTrainer(special_tokens=["<e>"], show_progress=False)
    )
    PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<e>").save_pretrained(tmp_path / "t")
    monkeypatch.setattr(text, "BLOCK_BYTES", 50)
    data, tokens = prepare({"a.txt": TEXT.encode()}, vocab=70_000, tokenizer=str(tmp_path / "t"))
    assert tokens == [*bpe.encode(TEXT).ids, bpe.token_to_id("<e>")]
    assert list(data.files) == ["data/tokens-0.u32"]


def test_files_are_joined_in_order_and_token_files_stay_where_they_are(prepare, tmp_path):
    data, tokens = prepare({"b.txt": b"abc", "a.bin": uint16(range(7)), "c.md": b"d"})
    assert tokens == [*b"abc", *range(7), *b"d"]
    assert data.entry["files"][1] == str(tmp_path / "a.bin")


def test_the_built_in_text_fits_any_vocabulary(prepare):
    data, tokens = prepare({})
    assert b"assert" in bytes(tokens) and not data.warnings
    data, folded = prepare({}, vocab=101)
    assert folded == [token % 101 for token in tokens]
    assert "modulo" in data.warnings[0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.bin": uint16([1] * 20 + [200])}, "token 200 at position 20 is beyond"),
        ({"a.txt": "0123456789é".encode()}, "token 195 at position 10 is beyond"),
        ({"a.bin": uint16(range(8))}, "has 8 tokens, but one sample needs 9"),
        ({"a.txt": b"short"}, "has 5 tokens, but one sample needs 9"),
        ({"a.bin": bytes(41)}, "no whole number of uint16 tokens"),
        ({"a.bin": np.arange(99, dtype="<i4").tobytes()}, "integers wider than uint16"),
        ({"a.bin": b""}, "is empty"),
        ({"a.txt": b"\xef\xbb\xbf \n"}, "holds no text"),
        ({"a.txt": None}, "No such file"),
        ({"a.txt": b"one\ntwo\ncaf\xe9 au lait"}, "a.txt:3"),
        ({"a.txt": "no byte-order mark".encode("utf-16-le")}, "zero byte"),
        ({"a.bin": b"\x93NUMPY" + bytes(40)}, "NumPy"),
        ({"a.bin": gzip.compress(b"some text")}, "gzip"),
        ({"a.csv.gz": gzip.compress(b"a,b")}, "is a table"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_is_refused(prepare, files, message):
    with pytest.raises(UserError, match=re.escape(message)):
        prepare(files, vocab=128)


def steps(corpus, *, dp=1, micro_batch=1, seed=0, shuffle=True):
    """For each of 5 steps of 4 samples, the samples' first tokens, by global micro-batch."""
    train = {"global_batch": 4, "micro_batch": micro_batch, "seed": seed}
    settings = {"train": train, "data": {"shuffle": shuffle}}
    micro_batches = {}
    for index in range(dp):
        loader = Loader(OneRank(dp=Axis(dp, index)), corpus, settings)
        for step in range(1, 6):
            batch = loader.batch(step)
            loader.advance()
            assert batch.loss_scale == 1 / (4 * corpus.seq_len)
            for micro in batch:
                assert torch.equal(micro.targets, micro.ids + 1)
                micro_batches[micro.key] = micro.ids[:, 0].tolist()
    return [first for key in sorted(micro_batches) for first in micro_batches[key]]


def test_the_order_depends_on_the_seed_alone(tmp_path):
    (tmp_path / "a.bin").write_bytes(uint16(range(33)))
    corpus = Corpus([tmp_path / "a.bin"], vocab=33, seq_len=3)
    epoch = list(range(0, 30, 3))
    assert steps(corpus, dp=2, shuffle=False) == epoch * 2
    order = steps(corpus)
    assert sorted(order[:10]) == sorted(order[10:]) == epoch != order[:10] != order[10:]
    assert order == steps(corpus, dp=4) == steps(corpus, dp=2, micro_batch=2)
    assert order != steps(corpus, seed=1)
    assert count_steps({"steps": 1, "epochs": 1.5, "global_batch": 4}, corpus) == 4


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_the_shuffle_is_a_permutation(size):
    assert sorted(permute(index, size, key=5) for index in range(size)) == list(range(size))


def test_no_offset_wraps_in_a_huge_file(tmp_path):
    samples, seq_len = 2**31 + 5, 2
    with (tmp_path / "sparse.bin").open("wb") as file:
        file.seek(2 * (samples - 1) * seq_len)
        file.write(uint16([7, 8, 9]))
    corpus = Corpus([tmp_path / "sparse.bin"], vocab=10, seq_len=seq_len)
    assert (corpus.samples, corpus.scanned) == (samples, False)
    assert corpus.sample(samples - 1).tolist() == [7, 8, 9]
    assert max(permute(index, samples, key=0) for index in range(50)) > 2**30
