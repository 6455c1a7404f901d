"""Messages on standard error. Standard output is kept for results."""

import logging

from rich.console import Console
from rich.text import Text

from scrimp.text._reading import printable

console = Console(stderr=True)


def say(message: str, style: str = "") -> None:
    """Print `message` as plain text: neither markup nor escape codes in it have any effect."""
    shown = "\n".join(map(printable, message.split("\n")))
    console.print(Text(shown, style), soft_wrap=True)


class ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say(f"Warning: {record.getMessage()}", style="yellow")
        else:
            say(record.getMessage())
