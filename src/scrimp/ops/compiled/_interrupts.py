"""Calling a compiled function that takes long, so that Ctrl-C can end it."""

import ctypes
import threading
from typing import Any


class _Interpreter(ctypes.Structure):
    """The fields of `Interpreter` in csrc/interrupts.h."""

    _fields_ = (
        ("release_gil", ctypes.c_void_p),
        ("take_gil", ctypes.c_void_p),
        ("check_signals", ctypes.c_void_p),
    )


# With this kind of call, ctypes keeps the GIL, and raises any exception that the function leaves.
_HoldingGil = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


def call_interruptibly(function: Any, arguments: ctypes.Structure) -> int:
    """Call `function(arguments, interpreter)`, which releases the GIL itself.

    Signal handlers run meanwhile. If one raises, the function ends early and that is raised here.
    """
    python = _Interpreter(
        release_gil=_address(ctypes.pythonapi.PyEval_SaveThread),
        take_gil=_address(ctypes.pythonapi.PyEval_RestoreThread),
    )
    if threading.current_thread() is threading.main_thread():
        python.check_signals = _address(ctypes.pythonapi.PyErr_CheckSignals)
    return int(_HoldingGil(_address(function))(ctypes.byref(arguments), ctypes.byref(python)))


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
