"""Writing a run's events as TensorBoard scalars, as they happen and without a background thread."""

import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from scrimp.errors import InputError
from scrimp.utils._files import writing_to


class TensorBoard:
    """A writer of one TensorBoard event file.

    Create it before measuring the process's memory, because it imports `tensorboard`.
    """

    def __init__(self, folder: Path) -> None:
        try:
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.record_writer import RecordWriter
        except ImportError:
            raise InputError(
                "--tensorboard needs the tensorboard package. "
                "Install it, or scrimp's tensorboard extra: pip install tensorboard"
            ) from None
        self._event = Event
        self._writer = RecordWriter
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{os.getpid()}"

    def record(self, event: Mapping[str, Any]) -> None:
        """Append one event of the run's log to the file."""
        kind = event["event"]
        step = event["step"]
        if kind == "start":
            # START makes TensorBoard drop what a killed run logged after its last checkpoint.
            restart = {"step": step + 1, "session_log": {"status": "START"}}
            records = [{"file_version": "brain.Event:2"}, restart]
        else:
            values = [{"tag": tag, "simple_value": value} for tag, value in _scalars(kind, event)]
            records = [{"step": step, "summary": {"value": values}}]
        with writing_to(self._path):
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                for fields in records:
                    message = self._event(wall_time=time.time(), **fields)
                    self._writer(file).write(message.SerializeToString())


def _scalars(prefix: str, figures: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """Yield (tag, value) for each number in nested `figures`, except the step."""
    for name, value in figures.items():
        if isinstance(value, Mapping):
            yield from _scalars(f"{prefix}/{name}", value)
        elif isinstance(value, int | float) and name != "step":
            yield f"{prefix}/{name}", float(value)
