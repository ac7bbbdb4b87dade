"""Measuring machines into a cluster file. `__main__` is what each rank runs."""

import shutil
import tempfile
from pathlib import Path

from shardwright.compiler.launch import start_in_background


def measure_machine(out: Path, ranks: int, device: str) -> str | None:
    """Writes `out` from ranks started as `run` starts them. Returns their output if they fail."""
    with tempfile.TemporaryDirectory(prefix="shardwright-") as folder:
        log, result = Path(folder, "log"), Path(folder, "cluster.yaml")
        script, flags = Path(__file__).with_name("__main__.py"), [str(result), device]
        with start_in_background(script, ranks, flags, log) as job:
            try:
                if job.wait():
                    return log.read_text(errors="replace")
            finally:
                job.terminate()
        shutil.copyfile(result, out)
    return None
