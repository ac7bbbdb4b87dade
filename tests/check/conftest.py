"""`check` on forked ranks, which start in milliseconds."""

import contextlib
import multiprocessing
import shutil
import signal
import sys

import pytest

from shardwright.compiler.check import probe
from shardwright.compiler.check.steps import check
from tests.support.ranks import RankFailure, program_entry, run_ranks


class Forked:
    """Stands in for the launcher's process."""

    def __init__(self, script, ranks, flags, log):
        log.touch()
        enter = program_entry(flags[1])
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=self._supervise, args=(ranks, flags, enter))
        self._process.start()
        self.terminate = self._process.terminate

    def wait(self):
        """Python drops an exit that is raised in a fork hook, so the signal may need repeating."""
        self._process.join(3)
        while self._process.is_alive():
            self.terminate()
            self._process.join(3)

    def poll(self):
        return self._process.exitcode

    @staticmethod
    def _supervise(ranks, flags, enter):
        def rank():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            enter()
            probe.main(flags)

        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        with contextlib.suppress(RankFailure):
            run_ranks(ranks, rank, strict=False)


@pytest.fixture(scope="session")
def checked():
    run_ranks(1, lambda: None)  # imports, once, what each rank would

    def run(out, steps=2, **options):
        return check(out, steps=steps, device="cpu", launcher=Forked, **options)

    return run


@pytest.fixture
def edited(tmp_path):
    """A copy of a program with each `old` in one file replaced."""

    def edit(program, file, *changes):
        out = shutil.copytree(program, tmp_path / "edited")
        text = (out / file).read_text()
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            assert old in text, text
            text = text.replace(old, new)
        (out / file).write_text(text)
        return out

    return edit
