"""Downloading from the Hugging Face hub in little memory."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_TRUE = "1", "ON", "YES", "TRUE"  # as the hub reads its variables
_lock = threading.Lock()
_before: list[bool] = []  # the setting that each open block found, as threads' blocks may overlap


@contextmanager
def plain_downloads() -> Iterator[None]:
    """Keep the hub from using its Xet client in the block, because that buffers gigabytes.

    `HF_HUB_DISABLE_XET=0` allows it all the same. The hub reads that variable only when it is first
    imported, so this sets the constant that it makes of it.
    """
    from huggingface_hub import constants

    is_disabled = os.environ.get("HF_HUB_DISABLE_XET", "1").upper() in _TRUE
    with _lock:
        _before.append(constants.HF_HUB_DISABLE_XET)
        constants.HF_HUB_DISABLE_XET = is_disabled
    try:
        yield
    finally:
        with _lock:
            constants.HF_HUB_DISABLE_XET = _before.pop()
