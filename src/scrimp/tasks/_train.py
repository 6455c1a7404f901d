"""`scrimp.train` and `scrimp plan`. Both check their inputs before they import torch."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from scrimp.distributed._launch import launch
from scrimp.errors import InputError, ScrimpError
from scrimp.memory._allocator import without_collecting
from scrimp.report._tensorboard import TensorBoard
from scrimp.runs._folder import RunFolder
from scrimp.settings._config import TrainConfig
from scrimp.tasks._opening import Found, Opened, open_for_plan, open_run
from scrimp.tasks._result import TrainResult
from scrimp.utils._forking import before_loading_torch


def train(
    config: TrainConfig, *, on_event: Callable[[dict[str, Any]], None] | None = None
) -> TrainResult:
    """Train a translation model or a chat model into `config.out`, or resume the run that is there.

    The budget covers the whole process, including any memory that the caller already holds. Under
    torchrun, every rank calls this function, and the ranks train one model together.

    Args:
        config: The settings. They must include `out`, and `train` or `mono`.
        on_event: A function that is called with a "start" event, and then with each event that is
            written to `log.jsonl`. An event is a dict, and its "event" key gives its kind.

    Returns:
        A `TrainResult`, with the run folder, the number of updates, the limit that was reached,
        the best validation scores and the peak memory.

    Raises:
        InputError: A setting or a file cannot be used, another run is using `config.out`, or that
            folder holds a run with other settings or data.
        BudgetTooSmall: The run does not fit in `config.memory`.
        ScrimpError: Training diverged, a file could not be written, or the device has less free
            memory than the plan needs.
        KeyboardInterrupt: Ctrl-C or SIGTERM arrived during training. The run is saved first,
            unless a second Ctrl-C follows.
    """
    if not (config.train or config.mono) or config.out is None:
        raise InputError("Training needs --train FILES or --mono FILES, and --out FOLDER.")
    folder = RunFolder(Path(config.out))
    board = TensorBoard(folder.tensorboard) if config.tensorboard else None
    with ExitStack() as stack:

        def claim_and_open() -> Opened:
            stack.enter_context(folder.claimed())
            return open_run(config, folder)

        found = _on_rank_zero(claim_and_open)

        before_loading_torch()
        with without_collecting():  # import torch only after learning the vocabulary
            from scrimp.tasks._session import run_session

        def tell(event: dict[str, Any]) -> None:
            if board and launch().is_rank_zero:
                board.record(event)
            if on_event:
                on_event(event)

        return run_session(config, found, folder, tell)


def plan(config: TrainConfig, *, sizes_given: bool = False) -> dict[str, Any]:
    """Return a summary of the plan that `train` would make. This needs no text and writes no run.

    `sizes_given` means that `vocab_size` and `max_len` were given, so the files need not exist.
    """
    if config.tensorboard:
        TensorBoard(Path())  # so that the plan counts the memory of its imports

    found = _on_rank_zero(lambda: open_for_plan(config, sizes_given=sizes_given))

    with without_collecting():
        from scrimp.tasks._session import plan_session

    return plan_session(config, found)


def _on_rank_zero(opening: Callable[[], Opened]) -> Found:
    """Call `opening` on rank 0, and return None on the other ranks.

    With several ranks, an error is returned, so that it can be raised once all have joined.
    """
    try:
        return opening() if launch().is_rank_zero else None
    except ScrimpError as error:
        if launch().size == 1:
            raise
        return error
