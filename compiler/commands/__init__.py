"""One module for each command: its flags, and a `main` whose docstring is its summary.

Each imports what it needs when it runs, so that `--help` and a mistake in a config do not wait
for torch.
"""

import argparse
from typing import NoReturn

from shardwright.ir.diagnostics import UserError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message, help=self.format_usage().strip())
