"""Refusing a budget that is too small for a beam search. This does not import torch."""

from scrimp.errors import BudgetTooSmall
from scrimp.memory._ledger import Ledger
from scrimp.memory._torch_build import build_advice
from scrimp.search._settings import SearchSettings


def search_refusal(smallest: Ledger, settings: SearchSettings, *, on_host: bool) -> BudgetTooSmall:
    """Return the error for a search whose longest sentence, alone, needs `smallest`."""
    hints = []
    if settings.beam > 1:
        flags = "--n-best or --beam" if settings.n_best > 1 else "--beam"
        hints.append(f"A smaller {flags} needs less.")
    hints += build_advice(on_host=on_host)
    return smallest.refusal(f"Translating with a beam of {settings.beam}", *hints, flag=True)
