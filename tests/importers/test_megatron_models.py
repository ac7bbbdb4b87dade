"""Scripts for BERT, T5, experts, long context and Muon."""

import pytest

from shardwright.compiler import compile_program
from shardwright.compiler.dsl import build_model
from shardwright.ir.diagnostics import UserError
from tests.data.support import write_megatron
from tests.importers.test_megatron import LIKE_LLAMA, NO_DROPOUT, SIZES, SMALL
from tests.tasks.texts import save_word_pieces

GPT = SMALL + "--train-iters 2 "
EXPERTS = GPT + "--swiglu --disable-bias-linear --ffn-hidden-size 8 --num-experts 4 "
BALANCING = "--moe-router-load-balancing-type"
ENCODER = (
    "--hidden-size 16 --num-attention-heads 2 --max-position-embeddings 16 --micro-batch-size 2 "
    "--train-iters 2 --lr 1e-3 --data-path text --split 1,0,0 --vocab-file vocab.txt "
)


@pytest.fixture
def word_pieces(tmp_path):
    """Returns the size of the vocabulary."""
    tokenizer = save_word_pieces(tmp_path / "tokenizer")
    (tmp_path / "vocab.txt").write_text("".join(f"{t}\n" for t in tokenizer.get_vocab()))
    write_megatron(tmp_path / "text", [list(range(5, 30))] * 4)
    return len(tokenizer)


def test_bert(imported, word_pieces, out):
    flags = "--num-layers 2 --seq-length 16 --mask-prob 0.2 --swiglu --reset-attention-mask"
    result = imported(f"torchrun pretrain_bert.py {ENCODER} {flags}")
    differences = {"the binary head", "--short-seq-prob", "--swiglu", "--reset-attention-mask"}
    assert result.unsupported == differences
    with pytest.raises(UserError, match=r"`data\.tokenizer` has no value"):
        result.load()
    config = compile_program(result.path, ["data.tokenizer=./tokenizer", f"out={out}"]).config
    assert (config.model.task, config.data.mask_rate) == ("masked_lm", 0.2)
    assert (config.model.args["vocab"], config.model.args["tanh_gelu"]) == (word_pieces + 2, True)


def test_t5(imported, word_pieces, out):
    flags = (
        "--encoder-num-layers 2 --decoder-num-layers 1 --encoder-seq-length 16 "
        "--decoder-seq-length 8 --vocab-extra-ids 100 --short-seq-prob 0 --no-bias-gelu-fusion"
    )
    result = imported(f"torchrun pretrain_t5.py {ENCODER} {flags}")
    assert not result.unsupported
    compiled = compile_program(result.path, ["data.tokenizer=./tokenizer", f"out={out}"])
    train, module = compiled.config.train, compiled.model.module
    assert (train.seq_len, train.decoder_seq_len) == (16, 8)
    assert (len(module.encoder), len(module.decoder)) == (2, 1)
    assert compiled.config.model.args["vocab"] == word_pieces + 102
    assert len(compiled.data.entry["markers"]["masks"]) == 100


def test_context_ranks_are_no_data_ranks(imported):
    result = imported(GPT + "--context-parallel-size 2 --cp-comm-type p2p")
    parallel = result.load().config.parallel
    assert (parallel.cp, parallel.dp, result.unsupported) == (2, 1, set())


def test_experts(imported, out):
    flags = (
        f"--moe-router-topk 3 --moe-ffn-hidden-size 24 {BALANCING} seq_aux_loss --moe-grouped-gemm "
        "--moe-aux-loss-coeff 0.01 --expert-model-parallel-size 2 --moe-z-loss-coeff 1e-3"
    )
    result = imported(EXPERTS + flags)
    assert result.unsupported == {"--moe-z-loss-coeff"}
    compiled = compile_program(result.path, [f"out={out}"])
    assert (compiled.config.parallel.ep, compiled.config.train.balance_loss) == (2, 0.01)
    mlp = compiled.model.module.blocks[0].mlp
    assert (mlp.top_k, mlp.normalize, mlp.experts.down_proj.shape) == (3, True, (4, 16, 24))


@pytest.mark.parametrize(
    ("script", "unsupported", "settings"),
    [
        (GPT + "--num-experts 4", {"--num-experts"}, {"model.args.experts": "None"}),
        (EXPERTS + "--moe-aux-loss-coeff 1", {BALANCING}, {"train.balance_loss": "1.0"}),
        (EXPERTS + "--moe-aux-loss-coeff 1 --micro-batch-size 1", set(), {}),
        (
            EXPERTS + f"{BALANCING} none --moe-aux-loss-coeff 1",
            set(),
            {"train.balance_loss": "None"},
        ),
        (EXPERTS + f"{BALANCING} sinkhorn", {BALANCING}, {"train.balance_loss": "???"}),
        (EXPERTS + "--moe-router-pre-softmax", set(), {"model.args.normalize": "False"}),
        (EXPERTS + "--moe-layer-freq 2", {"--moe-layer-freq"}, {}),
        (
            EXPERTS + "--expert-model-parallel-size 2 --context-parallel-size 2",
            {"--expert-model-parallel-size"},
            {"parallel.ep": "???"},
        ),
    ],
)
def test_what_differs_in_experts_is_reported(imported, script, unsupported, settings):
    result = imported(script)
    assert result.unsupported == unsupported
    assert {key: str(result.translation.settings.get(key)) for key in settings} == settings


def test_the_model_with_experts_has_mixtrals_parameters():
    sizes = SIZES | {"experts": 4, "tied": True}
    ours, mixtral = (
        build_model("megatron", sizes | LIKE_LLAMA | NO_DROPOUT),
        build_model("mixtral", sizes),
    )
    assert [p.shape for p in ours.parameters()] == [p.shape for p in mixtral.parameters()]


@pytest.mark.parametrize(
    ("flags", "rule", "scale", "unsupported"),
    [
        ("--muon-extra-scale-factor 0.2 --muon-coefficient-type simple", "match_rms_adamw", 1, 0),
        ("--muon-scale-mode shape_scaling", "original", 1, 1),
        ("--tensor-model-parallel-size 2", "match_rms_adamw", 5, 3),
    ],
)
def test_muon(imported, flags, rule, scale, unsupported):
    result = imported(f"{GPT} --optimizer muon --muon-momentum 0.8 {flags}")
    options = result.load().config.optimizer
    assert (options.name, options.momentum, options.nesterov) == ("muon", 0.8, False)
    assert (options.adjust_lr_fn, options.muon_lr_scale) == (rule, scale)
    assert len(result.unsupported) == unsupported
