"""How long a run trains, and how often it validates and saves."""

from dataclasses import dataclass

from scrimp.runs._progress import Progress


@dataclass(frozen=True)
class Length:
    """The fields are named as their flags. The first limit to be reached ends the run."""

    valid_every: int
    save_every: int
    steps: int | None = None
    epochs: int | None = None
    minutes: float | None = None
    patience: int | None = None

    def total_updates(self, per_epoch: int) -> int | None:
        """Return the number of updates that `steps` and `epochs` allow, if either is set."""
        limits = []
        if self.steps:
            limits.append(self.steps)
        if self.epochs:
            limits.append(self.epochs * per_epoch)
        return min(limits, default=None)

    def limit_reached(self, progress: Progress, per_epoch: int, seconds: float) -> str | None:
        """Return the name of the limit that ends the run now, if one does."""
        total = self.total_updates(per_epoch)
        if total is not None and progress.step >= total:
            return "steps" if total == self.steps else "epochs"
        if self.patience is not None and progress.validations_without_gain >= self.patience:
            return "patience"
        # However short the time, a run makes one update, so that there is something to save.
        if self.minutes is not None and progress.step and seconds >= 60 * self.minutes:
            return "minutes"
        return None
