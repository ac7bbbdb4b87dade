"""What users wrote and stored with a release.

Release 0.1.0 compiled the config in `0.1.0/` into program.tar.xz, which wrote `run/` with
`--stop-after 2` and `expected/` in an unbroken run. Only the paths of the config's own files were
edited. Never make them again with newer code.
"""

from pathlib import Path

RELEASE = Path(__file__).parent / "0.1.0"
