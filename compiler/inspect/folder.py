"""A compiled program's folder, read as far as it is asked about."""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from shardwright.compiler.imports import load_imports
from shardwright.compiler.launch import world_size
from shardwright.compiler.manifest import VERSION
from shardwright.ir.diagnostics import Location, UserError, VerificationError, nearest
from shardwright.ir.graph import Graph
from shardwright.ir.program import Program
from shardwright.ir.text import parse_ir
from shardwright.ir.verify.program import verify_program

_DAMAGE = OSError, ValueError, LookupError, TypeError, AttributeError, VerificationError


class ProgramFolder:
    def __init__(self, out: Path) -> None:
        world_size(out)  # which refuses a folder that holds no program
        self.out = out
        dumps = sorted((out / "ir").glob("[0-9][0-9]-*.ir"))
        self._dumps = {dump.stem.partition("-")[2]: dump for dump in dumps}
        if not dumps:
            raise UserError(f"{out / 'ir'} holds no IR", help="compile again")

    @property
    def passes(self) -> list[str]:
        """Those that ran, in their order, beginning with `trace`."""
        return list(self._dumps)

    def find_pass(self, name: str) -> str:
        if name not in self._dumps:
            match = nearest(name, self.passes)
            raise UserError(
                f"no pass `{name}` ran for this program",
                note=f"these did: {', '.join(self.passes)}",
                help=f"did you mean `{match}`?" if match else "name one of them",
            )
        return name

    def text_after(self, name: str) -> str:
        with self.reading(dump := self._dumps[self.find_pass(name)]):
            return dump.read_text("utf-8")

    def ir_after(self, name: str) -> Graph | Program:
        if name == self.passes[-1]:
            return self.program
        return self._parse(name)

    @cached_property
    def program(self) -> Program:
        """The IR from which the code was emitted."""
        name, dump = list(self._dumps.items())[-1]
        ir = self._parse(name)
        with self.reading(dump):
            is_whole = isinstance(ir, Program) and len(ir.stages) == ir.graph.mesh.size("pp")
            if not (isinstance(ir, Program) and is_whole and "overlap" in self._dumps):
                raise ValueError("it is not the whole IR of the last pass")
            verify_program(replace(ir, evaluation=None))  # That would need the user's operators.
        return ir

    def _parse(self, name: str) -> Graph | Program:
        """A long schedule is millions of objects and no garbage; collecting doubles the time."""
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return parse_ir(self.text_after(name), str(self._dumps[name]))
        finally:
            if was_collecting:
                gc.enable()

    @cached_property
    def manifest(self) -> dict[str, Any]:
        with self.reading(path := self.out / "manifest.json"):
            manifest: dict[str, Any] = json.loads(path.read_bytes())
            if not 1 <= manifest["version"] <= VERSION:
                raise ValueError(
                    f"it has format {manifest['version']}, and {VERSION} is the newest"
                )
        return manifest

    @cached_property
    def predicted(self) -> dict[str, Any] | None:
        """The cost model's figures. An older program has none."""
        if "predicted" not in self.manifest:
            return None
        with self.reading(self.out / "manifest.json"):
            predicted = self.manifest["predicted"]
            return {**predicted, "step_seconds": predicted["step_seconds"]}

    @cached_property
    def settings(self) -> dict[str, Any]:
        with self.reading(path := self.out / "settings.json"):
            return dict(json.loads(path.read_bytes()))

    def load_operators(self) -> None:
        """Run the user's files in `imports/`. An operator's cost depends on its schema."""
        with self.reading(self.out / "settings.json"):
            names = [Path(path).name for path in self.settings["model"].get("imports", ())]
        load_imports([self.out / "imports" / name for name in names])

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Blames a file for what goes wrong in reading it, or in taking values from it."""
        try:
            yield
        except _DAMAGE as error:
            raise UserError(
                "cannot read the description of the program",
                at=Location(str(path)),
                note=f"{type(error).__name__}: {error}",
                help="compile again",
            ) from None
