"""Tiny encoders and encoder-decoders, judged by the plain model on each sample, unpadded."""

import json
from dataclasses import dataclass

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForMaskedLM, AutoModelForSeq2SeqLM, PreTrainedModel

from shardwright.backends.runtime.data import open_corpus
from shardwright.compiler.dsl import build_model
from tests.data.support import write_megatron
from tests.support.oracle import IGNORED, VOCAB, Case, module_case, randomize, train_on

_BERT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 32,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
_T5 = {
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 48,
    "num_layers": 3,
    "num_heads": 4,
    "relative_attention_num_buckets": 8,
    "dropout_rate": 0.0,
    "decoder_start_token_id": 3,
}
_BART = {
    "d_model": 32,
    "max_position_embeddings": 32,
    "dropout": 0.0,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
}
CONFIGS = {"bert": _BERT, "roberta": _BERT, "t5": _T5, "mt5": _T5, "bart": _BART}
SPEC = {"vocab": VOCAB, "vocab_multiple": 1, "layers": 2, "hidden": 32, "heads": 4}


@dataclass
class TaskCase(Case):
    """Its documents are of many lengths, and each is a padded sample."""

    seq_len: int = 16

    def __post_init__(self):
        rng = np.random.default_rng(0)
        lengths = rng.integers(1, self.seq_len + 1, size=self.steps * self.global_batch)
        write_megatron(self.folder / "tokens", [list(rng.integers(4, 90, n)) for n in lengths])

    def data(self):
        return {"path": str(self.folder / "tokens"), "pack": False, "mask_rate": 0.3}

    def compile(self, out, *settings, strategy=None):
        self.out = out
        decoder = ["train.decoder_seq_len=10"] * (self.model["task"] == "seq2seq")
        return super().compile(out, *decoder, *settings, strategy=strategy)

    def reference(self, config):
        key = repr((config.optimizer, config.train.z_loss, config.data, config.eval))
        if key not in self._references:
            self._references[key] = train_on_samples(self.module, self.out, config)
        return self._references[key]


def task_case(folder, name, **changes):
    """`name` is a family of transformers, or a shipped model with `.sw`."""
    torch.manual_seed(0)
    if name.endswith(".sw"):
        spec, args = name.removesuffix(".sw"), {**SPEC, "dropout": 0, "attention_dropout": 0}
        model = {"spec": spec, "args": args, "task": "seq2seq" if spec == "t5" else "masked_lm"}
        case = module_case(folder, build_model(spec, args), model)
        return TaskCase(folder, case.module, case.model)
    config = AutoConfig.for_model(name, **{"vocab_size": VOCAB, **CONFIGS[name], **changes})
    has_decoder = config.is_encoder_decoder
    builder = AutoModelForSeq2SeqLM if has_decoder else AutoModelForMaskedLM
    module = randomize(builder.from_config(config, dtype=torch.float32))
    module.save_pretrained(folder / "hf")
    model = {"hf": str(folder / "hf"), "task": "seq2seq" if has_decoder else "masked_lm"}
    return TaskCase(folder, module, model)


def corpus_of(out):
    settings, layout = (json.loads((out / f"{n}.json").read_text()) for n in ("settings", "layout"))
    return open_corpus(out, settings, layout["vocab"])


def train_on_samples(module, out, config):
    corpus, train = corpus_of(out), config.train

    def samples(step):
        positions = range(step * train.global_batch, (step + 1) * train.global_batch)
        return [corpus.draw(position, (train.seed,), True) for position in positions]

    steps = list(map(samples, range(train.steps)))
    targets = [torch.cat(list(map(unpadded_targets, step)), 1) for step in steps]
    return train_on(module, config, targets, lambda m, step: predict_apart(m, steps[step]))


def unpadded_targets(sample):
    targets = sample["targets"]
    is_kept = targets != IGNORED if "decoder_ids" in sample else sample["attention_mask"] == 1
    return targets[is_kept][None]


def predict_apart(module, samples):
    """The logits, end to end. transformers makes a decoder's inputs by itself."""
    rows = []
    for sample in samples:
        ids, targets = sample["ids"][sample["attention_mask"] == 1][None], unpadded_targets(sample)
        if isinstance(module, PreTrainedModel):
            rows += module(input_ids=ids, labels=targets).logits
        elif "decoder_ids" in sample:
            decoder_ids = sample["decoder_ids"][None, : targets.shape[1]]
            rows += module(ids, torch.ones_like(ids), decoder_ids)
        else:
            rows += module(ids, torch.ones_like(ids))
    return torch.cat(rows)
