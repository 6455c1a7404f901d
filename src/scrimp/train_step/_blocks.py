"""Finding a model's repeated blocks, and applying activation checkpointing to some of them."""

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

from scrimp.train_step.restoring._generators import Generators
from scrimp.train_step.restoring._model_state import ModelState
from scrimp.utils._patching import replaced
from scrimp.utils._pytree import map_tensors

Caller = Callable[..., Any]  # takes what `checkpointed` does, after its generators

_SHARES = 4  # the blocks are checkpointed a quarter at a time, as each level costs a measured pass
_MOSTLY = 0.6  # of a module's weights; with more than this in repeated blocks, it is a stage


@dataclass(frozen=True)
class Block:
    """A unit of activation checkpointing: a module, or consecutive layers of a `Sequential`."""

    name: str
    module: nn.Module
    layers: range | None = None

    def modules(self) -> list[nn.Module]:
        inside: Any = self.module
        if self.layers is None:
            return [inside]
        return [inside[index] for index in self.layers]

    def weights(self) -> list[torch.Tensor]:
        return list(dict.fromkeys(w for module in self.modules() for w in module.parameters()))


def checkpointing_levels(model: nn.Module) -> list[tuple[Block, ...]]:
    """Return the blocks to checkpoint at each level, from none to the set that may save the most.

    The earliest blocks are checkpointed first: by the time the backward pass recomputes them, the
    activations of all later blocks have been freed.
    """
    fine = tuple(dict.fromkeys(_blocks(model, "", grouped=False)))
    coarse = tuple(dict.fromkeys(_blocks(model, "", grouped=True)))
    levels = [fine[: math.ceil(len(fine) * share / _SHARES)] for share in range(_SHARES + 1)]
    stem = tuple(_stem(model, fine[0])) if fine else ()
    return list(dict.fromkeys([*levels, stem + fine, stem + coarse]))


@contextmanager
def checkpointing(blocks: Sequence[Block], call: Caller) -> Iterator[None]:
    """Apply activation checkpointing to `blocks` inside the context, through `call`."""
    runs: dict[nn.Module, list[range]] = {}
    with ExitStack() as stack:
        for block in blocks:
            if block.layers is None:
                wrapped = partial(call, [block.module], block.module.forward)
                stack.enter_context(replaced(block.module, "forward", wrapped))
            else:
                runs.setdefault(block.module, []).append(block.layers)
        for module, ranges in runs.items():
            forward = partial(_sequence, call, list(module), ranges)  # type: ignore[call-overload]
            stack.enter_context(replaced(module, "forward", forward))
        yield


def _blocks(module: nn.Module, name: str, *, grouped: bool) -> Iterator[Block]:
    """Yield the repeated blocks. With `grouped`, n blocks of a `Sequential` form √n groups."""
    children = [(f"{name}.{key}".lstrip("."), child) for key, child in module.named_children()]
    if _is_sequence(module) and not any(_is_stage(child) for _, child in children):
        blocks = _runs_of_layers(module, name, children, grouped=grouped)
        if blocks:
            yield from blocks
            return
    kinds = Counter(type(child) for _, child in children)
    is_listing = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    for path, child in children:
        is_repeated = kinds[type(child)] > 1 and (is_listing or any(child.children()))
        is_callable = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if is_repeated and is_callable and _can_start(child) and not _is_stage(child):
            yield Block(path, child)
        else:
            yield from _blocks(child, path, grouped=grouped)


def _runs_of_layers(
    sequence: nn.Module, name: str, children: list[tuple[str, nn.Module]], *, grouped: bool
) -> list[Block]:
    """Divide a `Sequential` into blocks, or return none if it would make only one."""
    layers = list(sequence)  # type: ignore[call-overload]
    paths = {child: path for path, child in children}
    starts = [index for index, layer in enumerate(layers) if _can_start(layer)]
    if grouped and starts:
        starts = starts[:: math.ceil(math.sqrt(len(starts)))]
    if len(starts) < 2:
        return []
    blocks = []
    for start, end in pairwise([*starts, len(layers)]):
        # Wrap a single module where possible, as its parent may call the layers directly.
        stands_alone = not grouped or end == start + 1
        if stands_alone and any(layers[start].children()):
            blocks.append(Block(paths[layers[start]], layers[start]))
        else:
            blocks.append(Block(f"{name}[{start}:{end}]", sequence, range(start, end)))
    return blocks


def _stem(model: nn.Module, first: Block) -> Iterator[Block]:
    """Yield the convolutional modules before the first block, which see the full-size input."""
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
    """Return whether the module is a `Sequential` with the standard `forward`."""
    plain = isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward
    return plain and "forward" not in vars(module)


def _is_stage(module: nn.Module) -> bool:
    """Return whether the module is mostly a list of blocks, each of which is a better unit."""
    for inner in (module, *module.children()):
        if _is_sequence(inner) or isinstance(inner, nn.ModuleList):
            blocks = [child for child in inner.children() if _matrices(child) > 1]
            repeats = len({type(block) for block in blocks}) < len(blocks)
            if repeats and sum(map(_size, blocks)) > _MOSTLY * _size(module):
                return True
    return False


def _matrices(module: nn.Module) -> int:
    """Count the module's parameters that have more than one dimension."""
    return sum(weight.dim() > 1 for weight in module.parameters())


def _size(module: nn.Module) -> int:
    """Count the elements of the module's parameters, excluding embeddings."""
    layers = (layer for layer in module.modules() if not isinstance(layer, nn.Embedding))
    return sum(weight.numel() for layer in layers for weight in layer.parameters(recurse=False))


def _can_start(layer: nn.Module) -> bool:
    """Return whether a checkpointed block can start at this layer.

    The layer needs a weight matrix, and must not start in place, as a block's input is saved.
    """
    first = next(inner for inner in layer.modules() if not any(inner.children()))
    starts_in_place = _is_sequence(layer) and getattr(first, "inplace", False)
    return _matrices(layer) > 0 and not starts_in_place


def _sequence(call: Caller, layers: list[nn.Module], runs: list[range], x: Any) -> Any:
    """Run the layers in order, checkpointing each range in `runs`."""
    done = 0
    for run in runs:
        x = _chain(layers[done : run.start], x)
        part = layers[run.start : run.stop]
        x = call(part, partial(_chain, part), x)
        done = run.stop
    return _chain(layers[done:], x)


def _chain(layers: list[nn.Module], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


def checkpointed(
    generators: Generators,
    modules: list[nn.Module],
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call `forward` with activation checkpointing.

    The recomputation sees the same arguments, state and random numbers, and changes no state.
    """
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    before = ModelState(modules)
    drawn_before = generators.own_state()
    is_first = True
    # The first call may change a dict or a list that it is given.
    same_args, same_kwargs = map_tensors([args, kwargs], lambda tensor: tensor)

    def run(*_: Any) -> Any:
        nonlocal is_first
        if is_first:
            is_first = False
            return forward(*args, **kwargs)
        after = ModelState(modules)
        drawn_after = generators.own_state()
        before.restore()
        generators.restore_own(drawn_before)
        try:
            return forward(*same_args, **same_kwargs)
        finally:
            after.restore()
            after.attributes.shorten_lists()
            generators.restore_own(drawn_after)

    # Given the tensors, torch checks that they stay unchanged, and replays its own generators.
    return checkpoint(run, *args, *kwargs.values(), use_reentrant=False)
