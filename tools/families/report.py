"""The sweep's results as docs/families.md."""

import textwrap
from collections import Counter
from collections.abc import Mapping
from importlib.metadata import version

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tools.families.trial import FOR_EXPERTS, LAYOUT, SEQUENCE, STEPS, Kind, Result, Status

_KINDS: dict[Kind, str] = {
    "dense": "Dense, attention-based",
    "recurrent": "Recurrent, state-space and hybrid",
    "experts": "With experts",
}
_COLUMNS: dict[Status, str] = {
    "matches": "matches",
    "refused": "refused",
    "no plain model": "plain model does not run",
    "wrong": "wrong result",
    "crashed": "crashes",
}
_LONGEST_CAUSE = 150

_METHOD = f"""\
`make families` writes this page. It shrinks each class's default config by the names of its
attributes, to a width of 32, a vocabulary of 101 and two layers, or as many as it takes to have
each kind that the config lists. Dropout is off and biases are random. `tools/families/fixes.py`
holds the settings that some classes need besides. The model is saved, compiled from that folder
at `{LAYOUT}`, and trained on CPU ranks under the strict backend, for {STEPS} SGD steps on
sequences of {SEQUENCE} tokens.
A model with the [experts interface](experts.md) also gets `{FOR_EXPERTS}`.

- **matches**: the losses, gradient norms and every parameter's update agree with plain PyTorch, at
  the tolerances of [testing.md](testing.md). A config that turns on other code, or a longer
  sequence, may fare otherwise; `shardwright check` tests yours.
- **refused**: `compile` stops with the error shown.
- **plain model does not run**: with our tiny config, transformers could not build the model or
  train it on token ids alone, so nothing was compiled. These classes count against the total, as
  dense if they were never built.
- **split** is the share of the layers' matmul FLOPs that the two ranks divide; convolutions and
  scans are not counted. **collectives** is the most in one layer's forward. Megatron-LM has 2.

A class's kind follows from the modules that run in its forward. Multimodal classes get text alone.

```sh
make families ARGS="llama gpt2"               # only these
make families ARGS="--failed"                 # those that did not match last time
make families ARGS="--compile-only"           # no training, and this page is left alone
```

Each class's program, log and result are kept in `build/families/`."""


def format_report(results: Mapping[str, Result]) -> str:
    counts = Counter((result.kind, result.status) for result in results.values())
    totals = Counter(result.kind for result in results.values())
    matched, dense = counts["dense", "matches"], totals["dense"]
    percent = 100 * matched // dense
    lines = [
        "# Model families",
        "",
        f"**{matched} of the {dense} dense, attention-based causal language models ({percent}%)**",
        f"in transformers {version('transformers')} train at `{LAYOUT}` as in plain PyTorch,",
        f"as do {counts['experts', 'matches']} of the {totals['experts']} with experts.",
        "",
        *_header("kind", "classes", *_COLUMNS.values()),
        *(
            _row(title, totals[kind], *(counts[kind, status] for status in _COLUMNS))
            for kind, title in _KINDS.items()
        ),
        "",
        "## Method",
        "",
        _METHOD,
    ]
    for kind, title in _KINDS.items():
        lines += ["", f"## {title}", "", *_header("classes", "result", "split", "collectives")]
        lines += _rows({name: result for name, result in results.items() if result.kind == kind})
    return "\n".join(lines) + "\n"


def _rows(results: Mapping[str, Result]) -> list[str]:
    """Classes with the same result share a row."""
    rows: dict[tuple[str, ...], list[str]] = {}
    order = list(_COLUMNS)
    for name in sorted(results, key=lambda n: (order.index(results[n].status), _cost(results[n]))):
        result = results[name]
        cause = textwrap.shorten(result.cause, _LONGEST_CAUSE, placeholder=" ...")
        outcome = ": ".join(filter(None, [_COLUMNS[result.status], cause]))
        split = ("", "") if result.split is None else (f"{result.split:.0%}", result.collectives)
        short = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name].removesuffix("ForCausalLM")
        rows.setdefault((outcome, *map(str, split)), []).append(short)
    return [_row(", ".join(names), *cells) for cells, names in rows.items()]


def _cost(result: Result) -> tuple[float, int]:
    return -(result.split or 0), result.collectives


def _header(*titles: str) -> list[str]:
    return [_row(*titles), "|---" * len(titles) + "|"]


def _row(*cells: object) -> str:
    return "| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |"
