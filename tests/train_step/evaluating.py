"""Forcing the size of the micro-batches that evaluation takes."""

from scrimp.train_step import _generating


def two_rows_at_a_time(patch):
    def row_bytes(passes, *arguments, real=_generating._row_bytes):
        real(passes, *arguments)
        return int((passes.budget.ceiling - passes.device.held_bytes()) / 2.5)

    patch.setattr(_generating, "_row_bytes", row_bytes)
