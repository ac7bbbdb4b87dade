"""The files that hold a config's statements: the model's own, and the `strategy` file."""

from pathlib import Path

from shardwright.compiler.config import Config
from shardwright.compiler.dsl.statements import Statements, read_statements
from shardwright.compiler.dsl.syntax import find_model, parse_file
from shardwright.ir.diagnostics import UserError


def read_files(config: Config) -> list[Statements]:
    own = model_statements(config)
    if not config.strategy:
        return [own] if own else []
    path = Path(config.strategy)
    given = read_statements(*parse_file(path, "strategy"))
    if not given:
        raise UserError(
            f"{path.name} has no strategy block",
            key="strategy",
            help="put its statements inside `strategy { ... }`",
        )
    return [own, given] if own and not given.standalone else [given]


def model_statements(config: Config) -> Statements | None:
    if not config.model.spec:
        return None
    return read_statements(*parse_file(find_model(config.model.spec), "model.spec"))
