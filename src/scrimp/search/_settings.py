"""How to search. This imports no torch."""

from dataclasses import dataclass

from scrimp.errors import InputError

_WIDEST_BEAM = 1000


@dataclass(frozen=True)
class SearchSettings:
    beam: int
    length_penalty: float = 1.0  # a score is the log-probability over the length to this power
    n_best: int = 1

    def __post_init__(self) -> None:
        for name, value, kinds, low, high in (
            ("--beam", self.beam, (int,), 1, _WIDEST_BEAM),
            ("--length-penalty", self.length_penalty, (int, float), 0, 10),
            ("--n-best", self.n_best, (int,), 1, _WIDEST_BEAM),
        ):
            if isinstance(value, bool) or not isinstance(value, kinds) or not low <= value <= high:
                raise InputError(f"{name} must be from {low} to {high}, but got {value!r}.")
        if self.n_best > self.beam:
            raise InputError(
                f"--n-best {self.n_best} is more than the beam of {self.beam} holds. "
                f"Add --beam {self.n_best}."
            )


GREEDY = SearchSettings(beam=1)
