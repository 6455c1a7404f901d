"""Messages on standard error. Standard output is kept for results."""

import logging
import sys
from functools import cache
from typing import TYPE_CHECKING

from scrimp.text._reading import printable

if TYPE_CHECKING:
    from rich.console import Console

LINE_SECONDS = 15  # the least time between two lines of progress, which fill a log


@cache
def shared_console() -> "Console":
    from rich.console import Console  # a command that has nothing to draw starts sooner

    return Console(stderr=True)


def say(message: str, style: str = "") -> None:
    """Print `message` as plain text: neither markup nor escape codes in it have any effect."""
    if sys.stderr is None:  # it is closed, and `print` would write among the results
        return
    shown = "\n".join(map(printable, message.split("\n")))
    if not style and not shared_console.cache_info().currsize:  # so there is no bar to go above
        print(shown, file=sys.stderr, flush=True)
        return
    shared_console().out(shown, style=style or None, highlight=False)


class ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say(f"Warning: {record.getMessage()}", style="yellow")
        else:
            say(record.getMessage())
