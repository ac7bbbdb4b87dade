"""Making sure that the forward-only program is the model in eval mode."""

from collections.abc import Callable
from dataclasses import replace
from itertools import zip_longest

from torch import nn

from shardwright.ir.diagnostics import UserError
from shardwright.ir.graph import Block, Graph, Op, Region, Value, map_values
from shardwright.passes.canonicalize import Canonicalize
from shardwright.passes.errors import source_of
from shardwright.passes.evaluate import without_dropout
from shardwright.passes.variants import fingerprint


def check_eval_mode(module: nn.Module, traced: Graph, trace: Callable[[], Graph]) -> None:
    """Refuse a model in which `eval()` does anything but switch all dropout off.

    `trace` traces `module` as it is then, and gave `traced` in training mode.
    """
    module.eval()
    try:
        in_eval_mode = trace()
    finally:
        module.train()
    (block,) = traced.blocks.values()
    stripped = Block(block.name, {"forward": without_dropout(block.forward)})
    ours, theirs = map(_canonical, (replace(traced, blocks={block.name: stripped}), in_eval_mode))
    for (op, text), (other, wanted) in zip_longest(ours, theirs, fillvalue=(None, "")):
        if text != wanted:
            places = (source_of(each) for each in (op, other) if each)
            raise UserError(
                "the model cannot be evaluated: its eval mode is not its training mode without "
                "dropout",
                at=list(dict.fromkeys(filter(None, places))),
                key="eval",
                note=f"training without dropout runs {_name(op)} where eval mode runs "
                f"{_name(other)}",
                help="pass `training=self.training` to each dropout and let nothing else depend "
                "on the mode, or remove the `eval` settings",
            )


def _canonical(graph: Graph) -> list[tuple[Op | None, str]]:
    """Each operator, with a text that is equal where two compute the same."""
    (block,) = Canonicalize().apply(graph).blocks.values()
    body: Region = block.forward
    numbers: dict[Value, list[int]] = {value: [n] for n, value in enumerate(body.defined())}

    def text(op: Op) -> str:
        arguments = map_values((op.args, dict(op.kwargs)), numbers.__getitem__)
        return repr((op.kind, arguments, fingerprint(op.regions)))

    return [(op, text(op)) for op in body.ops]


def _name(op: Op | None) -> str:
    return f"`{op.kind}`" if op else "nothing"
