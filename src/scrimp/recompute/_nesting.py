"""The nested arguments of `scan`, as a flat list of tensors and a description of the nesting."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from scrimp.errors import InputError
from scrimp.utils._pytree import map_leaves


@dataclass(frozen=True)
class Nesting:
    """The structure of a pytree. Container types and the order of keys count in comparisons."""

    signature: list[object]
    template: Any = field(compare=False)  # the pytree, with the class `Tensor` for each tensor


def flatten(tree: object, name: str) -> tuple[list[Tensor], Nesting | None]:
    """Return the tensors in `tree` and its nesting. Error messages call the tree `name`."""
    leaves: list[Tensor] = []
    signature: list[object] = []

    def is_tensor(node: object) -> bool:
        if isinstance(node, Tensor):
            signature.append(Tensor)
            leaves.append(node)
        elif isinstance(node, dict):
            signature.append(list(node))
        elif isinstance(node, tuple | list):
            signature.append((type(node), len(node)))
        elif node is None:
            signature.append(None)
        else:
            raise InputError(
                f"{name} may hold tensors, None, and tuples, lists or dicts of them, but it holds "
                f"a {type(node).__name__}. Make that a tensor, or let the step function close "
                "over it."
            )
        return isinstance(node, Tensor)

    template = map_leaves(tree, lambda _: Tensor, is_tensor)
    if tree is None:
        return leaves, None
    return leaves, Nesting(signature, template)


def unflatten(leaves: Iterable[Tensor], nesting: Nesting | None) -> Any:
    """Rebuild the pytree that `nesting` describes from its tensors."""
    if nesting is None:
        return None
    rest = iter(leaves)
    return map_leaves(nesting.template, lambda _: next(rest), lambda node: node is Tensor)
