"""DOT to SVG, through Graphviz."""

import shutil
import subprocess

from shardwright.ir.diagnostics import UserError


def has_graphviz() -> bool:
    return shutil.which("dot") is not None


def render_svg(dot: str) -> str:
    if not has_graphviz():
        raise UserError(
            "an SVG needs Graphviz, and its `dot` program is not on the PATH",
            help="install it (apt install graphviz, brew install graphviz), or write a .dot file",
        )
    command = ["dot", "-Tsvg"]
    done = subprocess.run(command, input=dot, capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        raise UserError(
            f"Graphviz failed with status {done.returncode}",
            note=done.stderr.strip() or None,
            help="draw less with --module, or write a .dot file",
        )
    return done.stdout
