"""An operator called through `torch.ops` reads no tensor on the host."""

import pytest
import torch

from shardwright.backends.pytorch.expressions import expression
from shardwright.backends.pytorch.source import Expr
from shardwright.ir import aten
from shardwright.ir.builder import Builder
from shardwright.ir.graph import Value

X = torch.arange(6.0).view(2, 3)
INDEX = torch.tensor([[2], [0]])


@pytest.mark.parametrize(
    ("kind", "args", "kwargs"),
    [
        ("scatter", (X, 1, INDEX, -X), {}),
        ("scatter", (X, 1, INDEX, 0.5), {}),
        ("clamp", (X, X.flip(0), None), {}),
        ("clamp", (X, 1.5, None), {}),
        ("lerp", (X, -X, X / 8), {}),
        ("max", (X, 1, False), {}),
        ("max", (X,), {}),
        ("add", (X, 2.0), {"alpha": 3}),
        ("div", (X, X + 1), {"rounding_mode": "floor"}),
        ("rsub", (X, 1.0, 1), {}),
        ("gather", (X, 1, INDEX), {}),
    ],
)
def test_a_call_prints_no_tensor_to_choose_its_overload(monkeypatch, kind, args, kwargs):
    expected = aten.execute(kind, args, kwargs, "cpu")
    operands = [Value(aten.type_of(arg)) if torch.is_tensor(arg) else arg for arg in args]
    builder, printed = Builder(), []
    builder.emit(kind, *operands, **kwargs)
    text = expression(builder.ops[0], lambda value: Expr(f"args[{operands.index(value)}]")).text
    with monkeypatch.context() as patched:
        patched.setattr(torch.Tensor, "__repr__", lambda tensor: printed.append(tensor) or "")
        result = eval(text, {"aten": torch.ops.aten, "args": args})
    assert not printed, text
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
