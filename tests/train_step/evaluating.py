"""Forcing the size of the micro-batches that evaluation takes."""

from scrimp.train_step._generating import Generation


def two_rows_at_a_time(patch):
    def row_bytes(generation, chunk, real=Generation._row_bytes):
        real(generation, chunk)
        passes = generation._passes
        return int((passes.budget.ceiling - passes.device.held_bytes()) / 2.5)

    patch.setattr(Generation, "_row_bytes", row_bytes)
