"""A native model with its optimizer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from scrimp.checkpoint._saving import Saved
from scrimp.ops._compute import Compute
from scrimp.ops._dropout import KeyedDropout
from scrimp.optim._optimizer import Optimizer
from scrimp.optim._rule import FlatParameters, Zeros
from scrimp.translation.backends._protocols import Task, Update
from scrimp.translation.backends.native._backend import NativeBackend
from scrimp.translation.config._config import TrainConfig


class NativeTrainer(NativeBackend):
    """The `Trainable` for scrimp's own architectures. Call `add_optimizer` before any update."""

    def add_optimizer(self, config: TrainConfig, offloaded: Zeros | None) -> None:
        """Allocate the optimizer's state, through `offloaded` if that is given."""
        self._config, weights = config, self.model.weights
        self._optimizer = Optimizer(
            FlatParameters(weights.dense_shapes, weights.values, weights.grads, self.ranks),
            weights.shards,
            config.optimizer,
            weight_decay=config.weight_decay,
            clip_norm=config.clip_norm,
            ema=config.average,
            offloaded=offloaded,
        )

    def update(self, tasks: Sequence[Task], step: int, lr: float) -> Update:
        update = Update(self.compute_gradients(tasks, step), self._optimizer.step(lr))
        self.model.weights.refresh_operands()
        return update

    def compute_gradients(self, tasks: Sequence[Task], step: int) -> list[float]:
        """Return each task's mean loss, and accumulate the gradient of their weighted sum.

        Each rank is left with the dense gradient of its own sentences.
        """
        rate, smoothing = self._config.dropout, self._config.label_smoothing
        dropout_key = self._config.seed, step

        def mean_loss(task: Task, compute: Compute, dropout: KeyedDropout | None) -> float:
            model, batch = self._toward(task.direction), task.batch[self._own]
            scale = task.weight / task.batch.target_tokens
            losses = [
                model.add_gradients(batch[part.span], compute, part, dropout, smoothing, scale)
                for part in self.plan.split_for_training(batch.lengths())
            ]
            return float(sum(losses)) / task.batch.target_tokens

        def attempt(compute: Compute) -> list[float]:
            widest = 2 * self.model.spec.dim  # a bidirectional layer's output
            dropout = KeyedDropout(rate, widest, dropout_key, self.device.torch) if rate else None
            self.model.weights.zero_gradients()
            return [mean_loss(task, compute, dropout) for task in tasks]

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
