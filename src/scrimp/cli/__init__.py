"""The command line: flags in, progress and tables out."""

from scrimp.cli._main import main

__all__ = ["main"]
