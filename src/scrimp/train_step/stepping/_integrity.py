"""Making sure that a model in which only some weights have changed is never used or saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch.optim import Optimizer

from scrimp.errors import ScrimpError
from scrimp.train_step.stepping._around import around_step


class Integrity:
    """Whether the last change of a model's weights was completed."""

    def __init__(self) -> None:
        self._is_torn = False

    def require_whole(self) -> None:
        if self._is_torn:
            raise ScrimpError(
                "An update or a load stopped half way, so only some weights have changed. Load "
                "the last save."
            )

    def guarding(self, optimizer: Optimizer) -> ExitStack:
        """Count each of the optimizer's steps as a change, until the result is closed."""
        return around_step(optimizer, self.changing)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Finish the block before Ctrl-C takes effect. If it fails, the model is torn."""
        with _holding_signals():
            self._is_torn = True
            yield
            self._is_torn = False


@contextmanager
def _holding_signals() -> Iterator[None]:
    """Deliver Ctrl-C and SIGTERM when the block ends. A second Ctrl-C does not wait."""
    held: list[int] = []

    def hold(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in held:
            held.clear()
            raise KeyboardInterrupt
        held.append(number)

    # Only the main thread may set handlers. A signal with no handler of Python's ends the process.
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    handled = [number for number in numbers if callable(signal.getsignal(number))]
    before = {number: signal.signal(number, hold) for number in handled}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for received in held:
            signal.raise_signal(received)
