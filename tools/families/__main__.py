"""The sweep: each class in a forked process of its own, with results kept on disk."""

import argparse
import gc
import importlib
import json
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import time
import warnings
from dataclasses import asdict, replace
from multiprocessing.connection import Connection
from pathlib import Path

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support.ranks import LAZY_IMPORTS
from tools.families.report import format_report
from tools.families.trial import Result, attempt

CACHE = Path("build/families")
REPORT = Path("docs/families.md")
SECONDS = 300
MEMORY = 4 * 2**30
# Each class would import these for itself, which takes longer than its trial.
_SHARED = (
    *LAZY_IMPORTS,
    "shardwright.compiler.driver",
    "shardwright.compiler.models.huggingface",
    "transformers.models.llama.modeling_llama",
)


def main() -> int:
    classes = _classes()
    parser = argparse.ArgumentParser(prog="make families ARGS=", description=__doc__)
    parser.add_argument("types", nargs="*", help="model types to try; by default, all")
    parser.add_argument("--compile-only", action="store_true", help="train nothing")
    parser.add_argument("--failed", action="store_true", help="skip those that passed last time")
    options = parser.parse_args()
    if unknown := sorted(set(options.types) - set(classes)):
        parser.error(f"no class is listed under {', '.join(unknown)}")

    for name in _SHARED:
        importlib.import_module(name)
    gc.freeze()  # a collection in a child would copy every page
    passed = {"matches", "compiles"} if options.compile_only else {"matches"}
    for model_type in options.types or classes:
        if options.failed and (last := _cached(model_type)) and last.status in passed:
            continue
        result = _guarded(model_type, train=not options.compile_only)
        (CACHE / f"{model_type}.json").write_text(json.dumps(asdict(result), indent=1))
        split = (
            ""
            if result.split is None
            else f"{result.split:.0%} split, {result.collectives} collectives"
        )
        print(f"{model_type:26}{result.kind:10}{result.status:15}{result.cause[:200] or split}")
        sys.stdout.flush()

    results = {name: last for name in classes if (last := _cached(name))}
    statuses = {result.status for result in results.values()}
    if len(results) == len(classes) and "compiles" not in statuses:
        REPORT.write_text(format_report(results))
        print(f"wrote {REPORT}")
    return int(bool(statuses & {"wrong", "crashed"}))


def _classes() -> list[str]:
    """One model type for each class. Where a class has several, that of its text model."""
    types: dict[str, str] = {}
    for model_type, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        if name not in types or model_type.endswith("_text") or model_type in name.lower():
            types[name] = model_type
    return sorted(types.values())


def _cached(model_type: str) -> Result | None:
    file = CACHE / f"{model_type}.json"
    return Result(**json.loads(file.read_text())) if file.exists() else None


def _guarded(model_type: str, *, train: bool) -> Result:
    folder = (CACHE / model_type).resolve()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(model_type, folder, train, theirs))
    child.start()
    theirs.close()
    result, deadline = Result(), time.monotonic() + SECONDS
    try:
        while ours.poll(max(0, deadline - time.monotonic())):
            result = ours.recv()
        return replace(result, cause=f"not done after {SECONDS} s")
    except EOFError:
        child.join()
        return replace(result, cause="the process died") if child.exitcode else result
    finally:
        if child.pid and child.is_alive():
            os.killpg(child.pid, signal.SIGKILL)  # with its ranks
        child.join()


def _child(model_type: str, folder: Path, train: bool, pipe: Connection) -> None:
    os.setpgid(0, 0)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    warnings.simplefilter("ignore")
    sys.stdout = sys.stderr = (folder / "log.txt").open("w", buffering=1)
    for result in attempt(model_type, folder, train=train):
        pipe.send(result)


if __name__ == "__main__":
    sys.exit(main())
