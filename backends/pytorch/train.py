"""train.py, from its template. A line that ends in `#: NAME` is for programs that have that."""

from importlib import resources
from string import Template

from shardwright.backends.pytorch.probes import watched_modules
from shardwright.ir.program import Program


def emit_train(program: Program, compiled: bool = False, weighs: bool = False) -> str:
    probes = ["stage.watch"] if watched_modules(program) else []
    probes += ["Evaluation(mesh, state, evaluating)"] if program.evaluation else []
    return fill_template(
        probes, evaluates=bool(program.evaluation), compiled=compiled, weighs=weighs
    )


def fill_template(
    probes: list[str], *, evaluates: bool, compiled: bool = False, weighs: bool = False
) -> str:
    has = {"": True, "evaluation": evaluates, "probes": bool(probes), "compiled": compiled}
    has |= {"weights": weighs, "targets": not weighs}
    template = resources.files(__package__).joinpath("train.py.template").read_text("utf-8")
    lines = (line.partition("  #: ") for line in template.splitlines())
    text = "".join(f"{code}\n" for code, _, needed in lines if has[needed])
    return Template(text).substitute(
        probes=", ".join(probes), with_probes=", probes" * bool(probes)
    )
