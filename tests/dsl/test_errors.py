"""Golden errors. In errors/*.txt, `=== name` starts a case, and `error:` its expected text.

Before the error come a .sw file (models) or statements (strategies). Among them, a line `$ ...`
is a command-line override and a line `yaml: ...` goes into the config.
"""

import re
from pathlib import Path

import pytest

from shardwright.compiler.dsl.syntax import SHIPPED_MODELS
from shardwright.ir.diagnostics import UserError
from tests.dsl.helpers import build, resolve, token_ids


def cases(name):
    text = (Path(__file__).parent / "errors" / name).read_text(encoding="utf-8")
    found = re.findall(
        r"^=== (.*?)\n(.*?)^(error: .*?)\n+(?====|\Z)", text, re.MULTILINE | re.DOTALL
    )
    assert len(found) == text.count("=== ")
    return [pytest.param(given, expected, id=name) for name, given, expected in found]


def separate(given):
    overrides = re.findall(r"^\$ (.*)", given, re.MULTILINE)
    yaml = "".join(re.findall(r"^yaml: (.*\n)", given, re.MULTILINE))
    return re.sub(r"^(\$|yaml:) .*\n", "", given, flags=re.MULTILINE).rstrip(), overrides, yaml


def model_error(given):
    text, overrides, _ = separate(given)
    args = {name: int(value) for name, value in (each.split("=") for each in overrides)}
    with pytest.raises(UserError) as raised:
        build(text, **{name.removeprefix("model.args."): args[name] for name in args})(token_ids())
    return str(raised.value)


def strategy_error(given):
    statements, overrides, yaml = separate(given)
    with pytest.raises(UserError) as raised:
        resolve(statements or None, *overrides, yaml=yaml)
    return str(raised.value).replace(f"{Path.cwd()}/", "").replace(f"{SHIPPED_MODELS}/", "")


@pytest.mark.parametrize(("given", "expected"), cases("syntax.txt") + cases("models.txt"))
def test_model_errors(given, expected):
    assert model_error(given) == expected


@pytest.mark.parametrize(("given", "expected"), cases("strategies.txt"))
def test_strategy_errors(given, expected):
    assert strategy_error(given) == expected


def test_torchs_own_complaint_gets_a_place():
    error = model_error(
        "model M { e = Embedding(11, 8); w = Parameter(5)\nforward(i) { return e(i) + w } }"
    )
    assert error.startswith(
        "error: cannot compute `e(i) + w` from [2, 6, 8] and [5]\n --> net.sw:2:21"
    )
