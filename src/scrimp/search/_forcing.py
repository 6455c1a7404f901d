"""Scoring given translations token by token, with any decoder."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from scrimp.memory._arena import Arena
from scrimp.memory._devices import upload
from scrimp.search._beam_search import Decoder


def token_scores(
    decoder: Decoder, arena: Arena, targets: Sequence[Sequence[int]], prompt: Sequence[int]
) -> list[NDArray[np.float32]]:
    """Return the log-probability of each token of each target. The decoder has a beam of one."""
    rows = np.full((len(targets), len(prompt) + max(map(len, targets))), prompt[0], np.int64)
    for row, target in zip(rows, targets, strict=True):
        row[: len(prompt) + len(target)] = [*prompt, *target]
    (tokens,) = upload([rows], arena.device)
    columns = []
    for step in range(1, rows.shape[1]):
        with arena.frame():
            scores = decoder.log_probabilities(tokens[:, step - 1 : step])
            columns.append(scores.gather(1, tokens[:, step : step + 1]))
    found = torch.cat(columns[len(prompt) - 1 :], 1).cpu().numpy()
    return [row[: len(target)] for row, target in zip(found, targets, strict=True)]
