"""How to search, and what is found. This imports no torch."""

from dataclasses import dataclass

from scrimp.errors import InputError

Scored = tuple[float, list[int]]  # a score, and the tokens before the end token

_WIDEST_BEAM = 1000
_HIGHEST_LENGTH_PENALTY = 10


@dataclass(frozen=True)
class SearchSettings:
    beam: int
    length_penalty: float = 1.0  # a score is the log-probability over the length to this power
    n_best: int = 1
    needs_scores: bool = True  # or else a backend for which they are extra work may give 0

    def __post_init__(self) -> None:
        _require("--beam", self.beam, (int,), 1, _WIDEST_BEAM)
        _require("--length-penalty", self.length_penalty, (int, float), 0, _HIGHEST_LENGTH_PENALTY)
        _require("--n-best", self.n_best, (int,), 1, _WIDEST_BEAM)
        if self.n_best > self.beam:
            raise InputError(
                f"--n-best {self.n_best} is more than the beam of {self.beam} holds. "
                f"Add --beam {self.n_best}."
            )


def _require(flag: str, value: float, kinds: tuple[type, ...], low: int, high: int) -> None:
    is_number = isinstance(value, kinds) and not isinstance(value, bool)
    if not is_number or not low <= value <= high:
        raise InputError(f"{flag} must be from {low} to {high}, but got {value!r}.")


GREEDY = SearchSettings(beam=1)
