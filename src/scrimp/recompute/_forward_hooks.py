"""The forward hooks of modules, which torch lists only in private tables."""

from collections.abc import Iterable

from torch import nn

_AROUND_FORWARD = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


class ForwardHooks:
    """The forward hooks that some modules have now.

    A model may add hooks at its first call, and note that in an attribute, as transformers does to
    collect hidden states. If only the attribute were put back, it would add them a second time.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        tables = (vars(module).get(name) for module in modules for name in _AROUND_FORWARD)
        self._tables = [(table, dict(table)) for table in tables if isinstance(table, dict)]

    def restore(self) -> None:
        for table, saved in self._tables:
            if table.keys() != saved.keys():
                table.clear()
                table.update(saved)
