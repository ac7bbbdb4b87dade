"""The name that `checkpoint.storage` has in release 0.1.0."""

from .checkpoint.storage import read_metadata, read_pieces, write_pieces
from .stores import Piece

__all__ = ["Piece", "read_metadata", "read_pieces", "write_pieces"]
