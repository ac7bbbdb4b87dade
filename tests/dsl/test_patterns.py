import pytest
from torch import nn

from shardwright.compiler.dsl.patterns import ModuleTree, Pattern
from shardwright.ir.diagnostics import Location


def holder(**children):
    return nn.ModuleDict(children)


@pytest.fixture(scope="module")
def tree():
    def layer():
        return holder(attn=holder(q_proj=holder(), k_proj=holder()), mlp=holder())

    layers, head = nn.ModuleList(layer() for _ in range(12)), holder()
    odd = holder(**{"my head": holder(), "a*": holder(), "ab": holder()})
    return ModuleTree(holder(model=holder(layers=layers), head=head, odd=odd, alias=head))


@pytest.mark.parametrize(
    ("pattern", "paths"),
    [
        ("model.layers.1", ["model.layers.1"]),
        ("layers.1", ["model.layers.1"]),
        ("layers.1*", ["model.layers.1", "model.layers.10", "model.layers.11"]),
        ("layers.{9..10, 2}", ["model.layers.2", "model.layers.9", "model.layers.10"]),
        ("layers.0.*", ["model.layers.0.attn", "model.layers.0.mlp"]),
        ("0.attn.{k,q}_proj", ["model.layers.0.attn.q_proj", "model.layers.0.attn.k_proj"]),
        ("layers.0.{attn.q_proj, mlp}", ["model.layers.0.attn.q_proj", "model.layers.0.mlp"]),
        ("**.mlp", [f"model.layers.{index}.mlp" for index in range(12)]),
        ("model.**.layers", ["model.layers"]),
        ('odd."my head"', ["odd.my head"]),
        ('odd."a*"', ["odd.a*"]),
        ("odd.a*", ["odd.a*", "odd.ab"]),
        ("alias", ["alias"]),
    ],
)
def test_match(tree, pattern, paths):
    assert tree.match(Pattern(pattern, Location("plan.sw"))) == paths


@pytest.mark.parametrize(
    "patterns",
    [
        ["model.layers.*.attn.{q_proj, k_proj}", "model.layers.*.mlp"],
        ["model.layers.{0..3, 7, 9..11}"],
        ["model.layers.{0..5}.attn", "model.layers.{6..11}.mlp"],
        ["head", 'odd.{"my head", "a*"}'],
    ],
)
def test_compress_finds_the_short_spelling(tree, patterns):
    paths = [path for text in patterns for path in tree.match(Pattern(text, Location("plan.sw")))]
    assert tree.compress(paths) == patterns
