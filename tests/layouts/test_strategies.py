"""What the user tells the compiler is obeyed, recorded, or refused at its place."""

import pytest

from shardwright.compiler import UserError


def program_files(out):
    return {p.relative_to(out): p.read_bytes() for p in [*out.rglob("*.py"), out / "layout.json"]}


@pytest.mark.parametrize(
    "strategy, expected",
    [
        ("split layers.*.up by row over tp", {"up": "row"}),
        ("split layers.*.down by column over tp", {"down": "column"}),
        ("replicate layers.*.up", {"up": "none"}),
    ],
)
def test_any_split_gives_the_same_answer(net, out, strategy, expected):
    compiled = net("Stack").check(out, "tp=2", strategy=strategy)
    for module, kind in expected.items():
        parameter = compiled.lowered.program.graph.parameters[f"layers.2.{module}.weight"]
        shard = dict(parameter.type.placements).get("tp")
        assert getattr(shard, "dim", None) == {"column": 0, "row": 1, "none": None}[kind]


def test_a_tied_embedding_split_by_column(family, out):
    family("gpt2").check(out, "tp=2 pp=2", strategy="split wte by column over tp")


def test_cuts_inside_a_layer_and_recompute_of_chosen_modules(family, out):
    strategy = "cut before layers.1.mlp, lm_head\nrecompute layers.{0..1}\nrecompute layers.3.mlp"
    compiled = family("llama").check(out, "dp=2 tp=2 pp=3 zero=3", strategy=strategy)
    assert [len(stage["calls"]) for stage in compiled.manifest["stages"]] == [3, 4, 1]


def test_attention_spelled_out(family, out):
    family("mistral").check(out, "tp=2 attention=math")
    assert "attention.forward" not in (out / "blocks.py").read_text()


def test_the_head_counts_in_the_balance(family, out):
    def layers_on_last_stage(vocab):
        case = family("llama", num_hidden_layers=8, vocab_size=vocab)
        calls = case.compile(out, "pp=2").manifest["stages"][1]["calls"]
        return sum("layers" in call for call in calls)

    assert (layers_on_last_stage(101), layers_on_last_stage(1009)) == (4, 2)


@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom"])
def test_the_recorded_strategy_compiles_to_the_same_program(family, tmp_path, name):
    first, second = tmp_path / "first", tmp_path / "second"
    family(name).compile(first, "dp=2 tp=2 pp=2 zero=2 recompute=full")
    family(name).compile(second, strategy=(first / "strategy.sw").read_text())
    assert program_files(first) == program_files(second)


@pytest.mark.parametrize(
    "layout, strategy, message",
    [
        (
            "tp=2",
            "split h.0.ln_1 by row over tp",
            "`transformer.h.0.ln_1` has no matrix of its own",
        ),
        ("tp=2", "split h.0.mlp by row over tp", "such as `transformer.h.0.mlp.c_fc`"),
        (
            "tp=2",
            "split wte by row over tp\nsplit lm_head by row over tp",
            "ask for different splits",
        ),
        ("pp=2", "cut before wte", "the first stage would be empty"),
        ("pp=3", "cut before h.1, h.1.ln_1", "there is nothing between it and the cut before"),
        ("pp=2", "cut before h.1.mlp.dropout", "the forward runs no operator in it"),
        ("dp=1", "recompute drop", "there is nothing to recompute in `transformer.drop`"),
    ],
)
def test_statements_that_do_not_fit_the_graph(family, out, layout, strategy, message):
    with pytest.raises(UserError) as caught:
        family("gpt2").compile(out, layout, strategy=strategy)
    assert message in str(caught.value)
    assert caught.value.locations[0].file.endswith("out.sw")
    assert not out.exists()


def test_more_stages_than_the_model_has_parts(family, out):
    with pytest.raises(UserError, match="cannot be cut into 60 pipeline chunks"):
        family("gpt2").compile(out, "pp=60")
