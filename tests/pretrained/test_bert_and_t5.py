"""The examples of `masked_lm` and `seq2seq` on the real models, through the real commands."""

from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM, AutoTokenizer

from shardwright.compiler import compile_program
from tests.pretrained.test_smollm2 import shardwright
from tests.support.oracle import LOSS, read_outcome
from tests.tasks.support import corpus_of

EXAMPLES = Path(__file__).parents[2] / "examples"


def loss_of(model, samples):
    """transformers makes the decoder's inputs, and takes the loss."""
    ids, mask, labels = (
        torch.stack([sample[name] for sample in samples])
        for name in ("ids", "attention_mask", "targets")
    )
    with torch.no_grad():
        return model(input_ids=ids, attention_mask=mask, labels=labels).loss.item()


@pytest.mark.parametrize(
    ("example", "builder", "dropouts"),
    [
        ("bert", AutoModelForMaskedLM, ["hidden_dropout_prob", "attention_probs_dropout_prob"]),
        ("t5", AutoModelForSeq2SeqLM, ["dropout_rate"]),
    ],
)
def test_starts_at_transformers_loss_learns_and_exports(tmp_path, example, builder, dropouts):
    out, exported = tmp_path / "out", tmp_path / "export"
    overrides = [f"model.config.{name}=0.0" for name in dropouts]
    config = compile_program(EXAMPLES / f"{example}.yaml", [*overrides, f"out={out}"]).config
    assert (config.parallel.tp, config.parallel.pp) == (2, 2)
    shardwright("run", out)
    shardwright("export", out / "run", exported)

    corpus, ours, train = corpus_of(out), read_outcome(out), config.train
    first = [corpus.draw(position, (train.seed,), True) for position in range(train.global_batch)]
    held_out = [corpus.held_out.example(index) for index in range(16)]
    start = builder.from_pretrained(config.model.hf, dtype=torch.float32)
    tuned, report = builder.from_pretrained(exported, output_loading_info=True)
    expected, before, after = (
        loss_of(*each) for each in ((start, first), (start, held_out), (tuned, held_out))
    )
    print(f"first loss {ours.losses[0]}, in transformers {expected}; held out {before} -> {after}")
    np.testing.assert_allclose(ours.losses[0], expected, rtol=LOSS)
    assert after < before
    assert not any(report.values())
    assert all(torch.equal(p, ours.weights[name]) for name, p in tuned.named_parameters())
    assert AutoTokenizer.from_pretrained(exported).get_vocab()
