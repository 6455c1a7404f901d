"""Reporting of updates that are skipped because their gradient is not finite."""

import logging

from scrimp.errors import ScrimpError

_MOST_IN_A_ROW = 5  # a skipped update changes nothing, so several in a row blame the weights
_log = logging.getLogger("scrimp")


def report_skipped(gradient: str, so_far: int, in_a_row: int, way_out: str) -> None:
    """Warn of a skipped update, and raise `ScrimpError` if too many in a row were skipped."""
    _log.warning(
        f"{gradient} is not finite, so the weights stay as they were ({so_far} skipped so far)."
    )
    if in_a_row >= _MOST_IN_A_ROW:
        raise ScrimpError(
            f"{in_a_row} gradients in a row were not finite, so training has diverged. {way_out}"
        )
