"""Finding a model's repeated blocks, and running some of them twice instead of keeping them."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from scrimp.memory._sizes import MIB
from scrimp.train_step._restoring import Buffers, replaced
from scrimp.utils._pytree import map_tensors

_LARGEST_BUFFER = MIB  # that a block copies; larger ones are tables and masks


@dataclass(frozen=True)
class Block:
    """A module, or a run of the layers of a `Sequential`."""

    name: str
    module: nn.Module
    layers: range | None = None


def checkpointing_levels(model: nn.Module) -> list[tuple[Block, ...]]:
    """Sets of blocks to recompute, from none to those that may save the most.

    The first blocks go first: by their turn in backward, all that came after them is freed.
    """
    fine, coarse = (tuple(dict.fromkeys(_blocks(model, "", grouped=g))) for g in (False, True))
    levels = [fine[: math.ceil(len(fine) * quarters / 4)] for quarters in range(5)]
    stem = tuple(_stem(model, fine[0])) if fine else ()
    return list(dict.fromkeys([*levels, stem + fine, stem + coarse]))


@contextmanager
def checkpointing(blocks: Sequence[Block]) -> Iterator[None]:
    runs: dict[nn.Module, list[range]] = {}
    with ExitStack() as stack:
        for block in blocks:
            if block.layers is None:
                twice = partial(_checkpointed, [block.module], block.module.forward)
                stack.enter_context(replaced(block.module, "forward", twice))
            else:
                runs.setdefault(block.module, []).append(block.layers)
        for module, ranges in runs.items():
            forward = partial(_sequence, list(module), ranges)  # type: ignore[call-overload]
            stack.enter_context(replaced(module, "forward", forward))
        yield


def _blocks(module: nn.Module, name: str, *, grouped: bool) -> Iterator[Block]:
    """With `grouped`, a `Sequential` of n blocks is cut into √n runs."""
    children = [(f"{name}.{key}".lstrip("."), child) for key, child in module.named_children()]
    if _is_sequence(module) and not any(_is_stage(child) for _, child in children):
        layers = list(module)  # type: ignore[call-overload]
        paths = {child: path for path, child in children}
        starts = [index for index, layer in enumerate(layers) if _can_start(layer)]
        starts = starts[:: math.ceil(math.sqrt(len(starts)))] if grouped and starts else starts
        if len(starts) > 1:
            for start, end in pairwise([*starts, len(layers)]):
                # A block is taken alone where it can be, as its owner may call the layers itself.
                if any(layers[start].children()) and (not grouped or end == start + 1):
                    yield Block(paths[layers[start]], layers[start])
                else:
                    yield Block(f"{name}[{start}:{end}]", module, range(start, end))
            return
    kinds = Counter(type(child) for _, child in children)
    listed = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    for path, child in children:
        repeated = kinds[type(child)] > 1 and (listed or any(child.children()))
        callable_ = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if repeated and callable_ and _can_start(child) and not _is_stage(child):
            yield Block(path, child)
        else:
            yield from _blocks(child, path, grouped=grouped)


def _stem(model: nn.Module, first: Block) -> Iterator[Block]:
    """Convolutions that come before the blocks, and so see the input at its full size."""
    covered = {model, first.module}
    for name, module in model.named_modules():
        if module is first.module:
            return
        inner = set(module.modules())
        convolves = any(weight.dim() > 2 for weight in module.parameters())
        is_listing = isinstance(module, nn.ModuleList | nn.ModuleDict)
        if convolves and len(inner) > 1 and not is_listing and not inner & covered:
            covered |= inner
            yield Block(name, module)


def _is_sequence(module: nn.Module) -> bool:
    plain = isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward
    return plain and "forward" not in vars(module)


def _is_stage(module: nn.Module) -> bool:
    """Whether it is mostly a list of blocks, which are then the better unit."""
    for inner in (module, *module.children()):
        if _is_sequence(inner) or isinstance(inner, nn.ModuleList):
            blocks = [child for child in inner.children() if _matrices(child) > 1]
            repeats = len({type(block) for block in blocks}) < len(blocks)
            if repeats and sum(map(_size, blocks)) > 0.6 * _size(module):
                return True
    return False


def _matrices(module: nn.Module) -> int:
    return sum(weight.dim() > 1 for weight in module.parameters())


def _size(module: nn.Module) -> int:
    layers = (layer for layer in module.modules() if not isinstance(layer, nn.Embedding))
    return sum(weight.numel() for layer in layers for weight in layer.parameters(recurse=False))


def _can_start(layer: nn.Module) -> bool:
    """A block's input is kept, so its first layer must not be one that works in place."""
    first = next(inner for inner in layer.modules() if not any(inner.children()))
    return _matrices(layer) > 0 and not (_is_sequence(layer) and getattr(first, "inplace", False))


def _sequence(layers: list[nn.Module], runs: list[range], x: Any) -> Any:
    done = 0
    for run in runs:
        x, part = _chain(layers[done : run.start], x), layers[run.start : run.stop]
        x, done = _checkpointed(part, partial(_chain, part), x), run.stop
    return _chain(layers[done:], x)


def _chain(layers: list[nn.Module], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


def _checkpointed(
    modules: list[nn.Module], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """The second run has the same arguments, buffers and random numbers, and changes nothing."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    before, is_first = Buffers(modules, _LARGEST_BUFFER), True
    # The first run may change a dict or a list that it is given.
    again = map_tensors([args, kwargs], lambda tensor: tensor)

    def run(*_: Any) -> Any:
        nonlocal is_first
        if is_first:
            is_first = False
            return forward(*args, **kwargs)
        after = Buffers(modules, _LARGEST_BUFFER)
        before.restore_values()
        try:
            return forward(*again[0], **again[1])
        finally:
            after.restore_values()

    # Given the tensors, torch checks that they stay unchanged, and keeps their card's random state.
    return checkpoint(run, *args, *kwargs.values(), use_reentrant=False)
