"""The settings of `scrimp generate`."""

import math
from typing import NamedTuple

from scrimp.errors import InputError
from scrimp.settings._config import check_setting

NEW_TOKENS = 256


class Asking(NamedTuple):
    """How to choose an answer's tokens."""

    max_new_tokens: int = NEW_TOKENS
    temperature: float = 0.0
    seed: int = 1

    def check(self) -> None:
        check_setting("seed", self.seed)
        if type(self.max_new_tokens) is not int or self.max_new_tokens < 1:
            raise InputError(
                f"--max-new-tokens must be 1 or more, but got {self.max_new_tokens!r}."
            )
        is_number = isinstance(self.temperature, int | float)
        if not is_number or not 0 <= self.temperature < math.inf:
            raise InputError(f"--temperature must be 0 or more, but got {self.temperature!r}.")
