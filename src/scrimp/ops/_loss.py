"""An output projection and its cross-entropy, a chunk of rows at a time.

Shapes: N rows, C rows in a chunk, D width, V classes. The logits (C, V) dominate; (N, V) is
never built.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from scrimp.memory._arena import Arena
from scrimp.ops._compute import Compute
from scrimp.ops._geometry import spans
from scrimp.ops._weights import Weight


@dataclass(frozen=True)
class ChunkedLoss:
    """A chunked `F.cross_entropy(F.linear(hidden, weight, bias), target, reduction="none")`.

    Keeps: nothing, as each chunk's gradients are computed while its logits exist. Transient: the
    chunk's logits, twice with bf16 operands, and a few copies of its rows.
    """

    weight: Weight
    bias: Weight | None
    smoothing: float
    ignore_index: int
    chunk_rows: int

    def __call__(
        self,
        hidden: Tensor,
        target: Tensor,
        compute: Compute,
        scale: Tensor | None = None,
        hidden_grad: Tensor | None = None,
        log_totals: Tensor | None = None,
    ) -> Tensor:
        """Return each row's loss.

        With `scale` (N), also compute the gradients of `(scale * loss).sum()`. Those of the weight
        and the bias are added to their `grad`. The gradient of `hidden` is written to
        `hidden_grad`, which may be `hidden` itself. `log_totals` (N) gets each row's log-sum-exp.
        """
        arena = compute.arena
        exact = torch.promote_types(compute.dtype, torch.float32)
        losses = torch.empty(len(hidden), dtype=exact, device=hidden.device)
        for rows in spans(len(hidden), self.chunk_rows):
            with arena.frame():
                x = arena.cast(hidden[rows], compute.dtype)
                product = compute.linear(x, self.weight)
                scales = None if scale is None else scale[rows]
                if compute.kernels and self.bias is None and log_totals is None:
                    settings = self.ignore_index, self.smoothing, scales
                    compute.kernels.cross_entropy_(product, target[rows], *settings, losses[rows])
                else:
                    totals = None if log_totals is None else log_totals[rows]
                    self._cross_entropy_(product, target[rows], scales, losses[rows], totals, arena)
                if scale is None:
                    continue
                compute.add_weight_grad(product, x, self.weight)
                if hidden_grad is not None:
                    hidden_grad[rows] = compute.input_grad(product, self.weight)
        return losses

    def weight_grad(
        self, hidden: Tensor, target: Tensor, scale: Tensor, log_totals: Tensor, compute: Compute
    ) -> Callable[[slice], Tensor]:
        """Return a function that gives some classes' rows of the weight's gradient, in fp32.

        It computes their logits again, so the whole gradient never has to exist in fp32. Its result
        lasts until the arena's frame ends.
        """
        arena = compute.arena
        values = self.weight.operand
        scale = scale.where(target != self.ignore_index, 0).float()

        def of_classes(classes: slice) -> Tensor:
            part = values[classes]
            block = Weight(part, part, arena.take(*part.shape).zero_())
            for rows in spans(len(hidden), self.chunk_rows):
                with arena.frame():
                    x = arena.cast(hidden[rows], compute.dtype)
                    product = compute.linear(x, block)
                    if self.bias is not None:
                        product += self.bias.operand[classes]
                    grad = arena.cast(product, torch.float32).sub_(log_totals[rows, None]).exp_()
                    grad -= self.smoothing / len(values)
                    places = target[rows, None] - classes.start
                    inside = places.clamp(0, len(part) - 1)
                    # A row whose class is not among these adds nothing.
                    expected = torch.where(inside == places, self.smoothing - 1.0, 0.0)
                    grad.scatter_add_(1, inside, expected)
                    product.copy_(grad.mul_(scale[rows, None]))
                    compute.add_weight_grad(product, x, block)
            return block.grad

        return of_classes

    def _cross_entropy_(
        self,
        product: Tensor,
        target: Tensor,
        scale: Tensor | None,
        losses: Tensor,
        log_totals: Tensor | None,
        arena: Arena,
    ) -> None:
        """Write each row's loss and, with `scale`, turn `product` into its gradient."""
        counted = target != self.ignore_index
        classes = target.where(counted, 0)[:, None]  # any valid class will do for the others
        if self.bias is not None:
            product += self.bias.operand
        logits = arena.cast(product, losses.dtype)
        if log_totals is not None:
            torch.amax(logits, 1, out=log_totals)
        losses.copy_(self._log_softmax_and_loss(logits, classes).where(counted, 0))
        if log_totals is not None:  # each log-probability is its logit less the log-sum-exp
            log_totals -= logits.amax(1)
        if scale is not None:
            self._to_gradient(logits.exp_(), classes, scale.where(counted, 0).to(losses.dtype))
            if self.bias is not None and self.bias.grad.numel():
                self.bias.grad.add_(logits.sum(0))
            product.copy_(logits)

    def _log_softmax_and_loss(self, logits: Tensor, classes: Tensor) -> Tensor:
        """Turn the logits into log-probabilities in place, and return each row's loss."""
        torch.log_softmax(logits, 1, out=logits)
        expected = logits.gather(1, classes)[:, 0]
        if self.smoothing:
            expected = expected.lerp(logits.mean(1), self.smoothing)
        return -expected

    def _to_gradient(self, probabilities: Tensor, classes: Tensor, scale: Tensor) -> None:
        """Turn the probabilities into the scaled gradient of the logits, in place."""
        if self.smoothing:
            probabilities -= self.smoothing / probabilities.shape[1]
        chosen = probabilities.gather(1, classes) - (1 - self.smoothing)
        probabilities.scatter_(1, classes, chosen).mul_(scale[:, None])
