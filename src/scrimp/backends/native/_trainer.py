"""A native model with its optimizer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from scrimp.backends._protocols import WeightedBatch
from scrimp.backends.native._backend import NativeBackend
from scrimp.checkpoint._saving import Saved
from scrimp.ops._compute import Compute
from scrimp.ops._dropout import KeyedDropout
from scrimp.optim._optimizer import Optimizer
from scrimp.optim._rule import FlatParameters, Zeros
from scrimp.optim._settings import UpdateSettings
from scrimp.runs._protocols import Update


class NativeTrainer(NativeBackend):
    """The `Trainable` for scrimp's own architectures. Call `add_optimizer` before any update."""

    def add_optimizer(self, settings: UpdateSettings, offloaded: Zeros | None) -> None:
        """Allocate the optimizer's state, through `offloaded` if that is given."""
        self._settings = settings
        weights = self.model.weights
        self._optimizer = Optimizer(
            FlatParameters(weights.dense_shapes, weights.values, weights.grads, self.ranks),
            weights.shards,
            settings.optimizer,
            weight_decay=settings.weight_decay,
            clip_norm=settings.clip_norm,
            ema=settings.average,
            offloaded=offloaded,
        )

    def update(self, batches: Sequence[WeightedBatch], step: int, lr: float) -> Update:
        losses = self.compute_gradients(batches, step)
        norm = self._optimizer.step(lr)
        self.model.weights.refresh_operands()
        return Update(losses, norm)

    def compute_gradients(self, batches: Sequence[WeightedBatch], step: int) -> list[float]:
        """Return each batch's mean loss, and accumulate the gradient of their weighted sum.

        Each rank is left with the dense gradient of its own sentences.
        """
        rate = self._settings.dropout
        smoothing = self._settings.label_smoothing
        dropout_key = self._settings.seed, step

        def mean_loss(each: WeightedBatch, compute: Compute, dropout: KeyedDropout | None) -> float:
            model = self._toward(each.direction)
            batch = each.batch[self._own]
            scale = each.weight / each.batch.target_tokens
            losses = [
                model.add_gradients(batch[part.span], compute, part, dropout, smoothing, scale)
                for part in self.plan.split_for_training(batch.lengths())
            ]
            return float(sum(losses)) / each.batch.target_tokens

        def attempt(compute: Compute) -> list[float]:
            widest = 2 * self.model.spec.dim  # a bidirectional layer's output
            dropout = None
            if rate:
                dropout = KeyedDropout(rate, widest, dropout_key, self.device.torch)
            self.model.weights.zero_gradients()
            return [mean_loss(each, compute, dropout) for each in batches]

        return self.ranks.sum(*self._run(attempt))

    def state(self) -> list[Saved]:
        return [part.under("weights") for part in self.weights()] + self._optimizer.saved()

    def after_load(self, optimizer_steps: int) -> None:
        self.model.weights.refresh_operands()
        self._optimizer.steps = optimizer_steps

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        self._swap_ema()
        yield
        self._swap_ema()  # not after a failure, which ends the run and saves nothing

    def _swap_ema(self) -> None:
        if self._optimizer.ema:
            self._optimizer.ema.swap()
            self.model.weights.refresh_operands()

    def _measured_parts(self) -> dict[str, int]:
        return super()._measured_parts() | {"optimizer": self._optimizer.held_bytes()}
