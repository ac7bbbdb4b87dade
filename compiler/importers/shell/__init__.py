"""Works out the commands that a shell script would run, without running any."""

from shardwright.compiler.importers.shell.interpreter import Invocation, Reading, read_script

__all__ = ["Invocation", "Reading", "read_script"]
