"""The IR's text form."""

from shardwright.ir.text.printer import format_ir, format_record, format_type

__all__ = ["format_ir", "format_record", "format_type"]
