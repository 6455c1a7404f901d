"""The entry point, and the exit codes."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence

from scrimp.cli._console import ConsoleHandler, say
from scrimp.errors import BudgetTooSmall, InputError, ScrimpError
from scrimp.memory._allocator import without_collecting
from scrimp.memory._torch_build import skip_unloading
from scrimp.utils._threads import spin_briefly

_FAILED = 1
_BAD_INPUT = 2
_TOO_SMALL = 3
_INTERRUPTED = 130  # as a shell reports Ctrl-C


def run() -> None:
    """Run the command line as the whole of this process."""
    code = _FAILED
    spin_briefly()
    skip_unloading(lambda: code)
    code = main()
    gc.freeze()  # or Python would spend up to half a second collecting modules as it exits
    sys.exit(code)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code."""
    with without_collecting():
        from cyclopts import CycloptsError

        from scrimp.cli._commands import app
        from scrimp.cli._flags import normalised

    log = logging.getLogger("scrimp")
    handler = ConsoleHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        words = normalised(sys.argv[1:] if argv is None else argv)
        command, bound, _ = app.parse_args(words, print_error=False, exit_on_error=False)
        command(*bound.args, **bound.kwargs)
    except (CycloptsError, InputError) as error:
        return _fail(error, _BAD_INPUT)
    except BudgetTooSmall as error:
        return _fail(error, _TOO_SMALL)
    except BrokenPipeError:  # the reader has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED
    except (ScrimpError, OSError) as error:
        return _fail(error, _FAILED)
    except KeyboardInterrupt as interrupt:
        resume = " The same command resumes it." if interrupt.args else ""
        say(f"Interrupted. {interrupt}{resume}")
        return _INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, before)
        log.removeHandler(handler)
    return 0


def _fail(error: Exception, code: int) -> int:
    say(f"Error: {error}", style="red")
    return code
