"""Putting off Ctrl-C and SIGTERM until the run is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from scrimp.runs._protocols import Stop


@contextmanager
def deferred_interrupts() -> Iterator[Stop]:
    """Yield a function that tells whether a signal came. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def note(number: int, _frame: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    in_main = threading.current_thread() is threading.main_thread()  # only it may set handlers
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
