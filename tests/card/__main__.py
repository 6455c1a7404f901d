"""Run a module or a script on the stand-in: python -m tests.card (-m MODULE | SCRIPT) ARGS..."""

import runpy
import sys

from tests.card import stand_in

with stand_in():
    if sys.argv[1] == "-m":
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        del sys.argv[0]
        runpy.run_path(sys.argv[0], run_name="__main__")
