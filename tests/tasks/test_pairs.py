"""Samples that come with their targets: pairs in files, and the items of a Dataset."""

import pytest

from shardwright.compiler import cli
from shardwright.ir.diagnostics import UserError
from tests.data.support import write_records
from tests.support.oracle import IGNORED as X
from tests.tasks.texts import (
    CLS,
    END,
    PAD,
    SIZE,
    listed,
    open_task,
    rows,
    save_sentinels,
    save_word_pieces,
)

A, B, C, D, E = range(5, 10)
SHORT = {
    "ids": [A, B, END, PAD],
    "attention_mask": [1, 1, 1, 0],
    "targets": [C, END, X],
    "decoder_ids": [PAD, C, PAD],
}
CUT = {
    "ids": [A, B, C, END],
    "attention_mask": [1, 1, 1, 1],
    "targets": [E, D, END],
    "decoder_ids": [PAD, E, D],
}
TEXTS = [("a b", "c"), ("a b c d e", "e d c")]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    save_word_pieces(folder / "masked_lm")
    save_sentinels(folder / "seq2seq")
    return folder


@pytest.fixture
def opened(tmp_path, tokenizers):
    def run(task="seq2seq", **settings):
        sizes = {"seq_len": 4, "decoder": 3 if task == "seq2seq" else None}
        return open_task(tmp_path, task, tokenizer=str(tokenizers / task), **sizes | settings)

    return run


def write_pairs(path, names=("source", "target")):
    return write_records(path, [dict(zip(names, pair, strict=True)) for pair in TEXTS])


def samples(corpus):
    return [rows(corpus.example(index)) for index in range(corpus.samples)]


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        (("source", "target"), {}),
        (("prompt", "completion"), {}),
        (("en", "de"), {"field": "en", "target_field": "de"}),
    ],
)
def test_a_pair_is_one_sample_and_keeps_its_closing_tokens(tmp_path, opened, names, settings):
    corpus = opened(path=write_pairs(tmp_path / "pairs.jsonl", names), **settings)
    assert samples(corpus) == [SHORT, CUT]
    assert "2 pairs, 1 too long and truncated" in corpus.description


def test_pairs_are_tokenised_ahead_of_time(tmp_path, tokenizers, opened):
    flags = f"--tokenizer {tokenizers}/seq2seq --out {tmp_path}/t --field en --target-field de"
    source = write_pairs(tmp_path / "pairs.jsonl", ("en", "de"))
    assert cli.main(["data", source, *flags.split(), "--workers", "1"]) == 0
    corpus = opened(path=str(tmp_path / "t"), mask_rate=0.3)
    assert samples(corpus) == [SHORT, CUT]
    assert "data.mask_rate does not change" in corpus.warnings[0]


def test_text_and_pairs_are_blended_and_pairs_held_out(tmp_path, opened):
    (text := tmp_path / "text.txt").write_text("a b c d e " * 7)
    paths = [str(text), write_pairs(tmp_path / "pairs.jsonl")]
    held_out = {"path": write_pairs(tmp_path / "held.jsonl")}
    corpus = opened(path=paths, weights=[3, 1], evaluation=held_out)
    drawn = [rows(corpus.draw(position, (0,), True)) for position in range(16)]
    assert sum(sample in (SHORT, CUT) for sample in drawn) == 4
    assert sum(sample["targets"][0] >= SIZE for sample in drawn) == 12
    assert samples(corpus.held_out) == [SHORT, CUT]
    with pytest.raises(UserError, match="this file is text, but others"):
        opened(path=paths)


@pytest.mark.parametrize(
    ("second", "settings", "cause"),
    [
        ({"text": "a b"}, {}, "document 2 is not a source followed by its target"),
        ({"source": "a"}, {}, "`source` with `target`"),
        ({"source": "a", "target": 3}, {}, "`target` is a number, not text"),
        ({"source": "a", "target": "b"}, {"target_field": "targt"}, "did you mean `target`"),
        ({"source": "a", "target": "b"}, {"overlong": "drop"}, "cannot be dropped"),
    ],
)
def test_bad_pairs_are_refused(tmp_path, opened, second, settings, cause):
    path = write_records(tmp_path / "a.jsonl", [{"source": "a", "target": "b"}, second])
    with pytest.raises(UserError, match=cause):
        opened(path=path, **settings)


def test_a_dataset_gives_pairs(opened):
    padded = {"input_ids": [A, B, END, PAD, PAD], "attention_mask": [1, 1, 1, 0, 0]}
    items = [padded | {"labels": [C, END, X, X]}, [[A, B, C, D, E, END], [E, D, C, END]]]
    assert samples(opened(dataset=listed(items[:1]))) == [SHORT]
    assert samples(opened(dataset=listed(items), overlong="truncate")) == [SHORT, CUT]


def test_a_dataset_gives_its_own_hidden_tokens(opened):
    item = {"input_ids": [PAD, CLS, D, END], "attention_mask": [0, 1, 1, 1], "labels": [X, X, A, X]}
    assert samples(opened("masked_lm", dataset=listed([item | {"token_type_ids": [0] * 4}]))) == [
        {"ids": [CLS, D, END, PAD], "attention_mask": [1, 1, 1, 0], "targets": [X, A, X, X]}
    ]


@pytest.mark.parametrize(("task", "before"), [("masked_lm", [CLS]), ("seq2seq", [])])
def test_items_without_labels_are_hidden_as_a_file_is(tmp_path, opened, task, before):
    tokens, sizes = [A, B, C, D, E] * 6, {"seq_len": 31 + len(before), "decoder": None}
    (text := tmp_path / "text.txt").write_text("a b c d e " * 6)
    expected = opened(task, path=str(text), **sizes)
    for item in (tokens, {"input_ids": [*before, *tokens, END]}):
        corpus = opened(task, dataset=listed([item]), **sizes)
        for epoch in range(2):
            actual = corpus.draw(epoch, (0,), False)
            assert rows(actual) == rows(expected.draw(epoch * expected.samples, (0,), False))


@pytest.mark.parametrize(
    ("task", "item", "cause"),
    [
        ("masked_lm", [A, B, C], "has 5 tokens with its markers, but train.seq_len is 4"),
        ("masked_lm", [[A, B], [A]], "its parts have 2 and 1 tokens"),
        ("masked_lm", {"input_ids": [A], "token_type_ids": [1]}, "a second token type"),
        ("seq2seq", [[A], [A] * 4], "has 4 labels, but train.decoder_seq_len is 3"),
        ("seq2seq", [[A], [999]], "999"),
        ("seq2seq", {"input_ids": [A], "decoder_input_ids": [A]}, "made from its `labels`"),
        ("seq2seq", {"source": "a"}, "it has no `input_ids`"),
    ],
)
def test_bad_items_are_refused(opened, task, item, cause):
    with pytest.raises(UserError, match=cause):
        opened(task, dataset=listed([item]))
