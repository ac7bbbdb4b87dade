"""The IR's text form, for dumps, diffs and hand-written tests. `grammar.lark` defines it.

    mesh tp=2
    trainable mlp.up.weight: f32[8,4]{tp: shard(0, 16x1)}

    block mlp {
      forward(%x: f32[2,4]{tp: copy}) {
        @ up (model.py:41 'return self.up(x)')
        %w: f32[8,4]{tp: shard(0, 16x1)} = weight('up.weight')
        %0: f32[2,8]{tp: shard(1, 16x1)} = linear(%x, %w, None)
        return %0
      }
    }

    call mlp: mlp module=mlp {
      weight up.weight
    }

An `@` line gives the origin of the operators below it in its region. `%x#1` is a second value with
the hint `x`, and `%0` has no hint. A tiling is `repeats x units x widths`, less a `repeats` of 1. A
weight with no `= parameter` is the parameter of that name in the call's module.
"""

from shardwright.ir.text.parser import parse_ir
from shardwright.ir.text.printer import format_ir, format_record, format_stage, format_type

__all__ = ["format_ir", "format_record", "format_stage", "format_type", "parse_ir"]
