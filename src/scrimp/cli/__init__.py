"""The `scrimp` command line."""

from scrimp.cli._main import main

__all__ = ["main"]
