"""What users wrote and stored with a release.

Release 0.1.0 compiled the config in `0.1.0/` into program.tar.xz, which wrote `run/` with
`--stop-after 2` and `expected/` in an unbroken run. Only the paths of the config's own files were
edited. Never make them again with newer code.

Commit 859092c wrote `frozen/` in the same way, from a module with `requires_grad=False` weights.
Its checkpoint has format 2, so the checksum of the edited record was taken again.
"""

from pathlib import Path

RELEASE = Path(__file__).parent / "0.1.0"
WITH_FROZEN = Path(__file__).parent / "frozen"
