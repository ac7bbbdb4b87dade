"""The tokens with which `masked_lm` and `seq2seq` frame, pad and hide a text."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from shardwright.backends.runtime.data import opening
from shardwright.backends.runtime.data.makers import Markers
from shardwright.compiler.config.schema import Config
from shardwright.compiler.tokenise.tokenizer import Specials, Tokenizer
from shardwright.ir.diagnostics import UserError

SENTINELS = 100
"""As many as T5 has, and as Megatron-LM's scripts add to their vocabulary."""
PIECES = f"{opening.FOLDER}/word-pieces-v1.npy"


def find_markers(
    config: Config, tokenizer: Tokenizer, vocab: int, decoder_start: int | None, scratch: Path
) -> Markers:
    """Without a mask or sentinels of the tokenizer's, the vocabulary's last tokens serve."""
    data, specials = config.data, tokenizer.specials()
    if data.end_of_text is not None:
        ends = (data.end_of_text,)
        specials = replace(specials, after=ends, all=(*specials.all, *ends))
    masks = _masks(config, specials, vocab)
    pad = specials.pad or 0
    start = pad if decoder_start is None else decoder_start
    if (last := max(*masks, *specials.before, *specials.after, pad, start)) >= vocab:
        raise UserError(
            f"{config.model.task} needs token {last}, which is beyond the vocabulary of {vocab}",
            key="data.mask_token" if last == data.mask_token else "data.tokenizer",
            help="use the model's own tokenizer and its tokens, or enlarge the vocabulary",
        )
    if specials.pieces:
        (scratch / PIECES).parent.mkdir(parents=True, exist_ok=True)
        np.save(scratch / PIECES, np.array(specials.pieces, np.int32))
    return Markers(
        vocab=min(vocab, specials.taken or vocab),
        masks=masks,
        before=specials.before,
        after=specials.after,
        special=specials.all,
        pad=pad,
        start=start,
        pieces=PIECES if specials.pieces else None,
    )


def _masks(config: Config, specials: Specials, vocab: int) -> list[int]:
    is_single, given = config.model.task == "masked_lm", config.data.mask_token
    if given is None and (own := specials.mask if is_single else specials.sentinels):
        return list(own)
    first, lowest = (vocab - 1, specials.taken) if given is None else (given, 0)
    return list(range(first, lowest - 1, -1)[: 1 if is_single else SENTINELS])
