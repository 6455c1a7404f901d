"""Choosing one of a model's translation directions."""

from scrimp.errors import InputError
from scrimp.text._parallel import listed
from scrimp.text._sources import Direction, is_same_code


def pick_direction(
    known: list[Direction], source: str | None, target: str | None, names: tuple[str, str]
) -> Direction:
    """Return the only direction in `known` that matches `source` and `target`.

    `names` are the caller's names for those two arguments, for use in error messages.
    """
    fitting = [(a, b) for a, b in known if source in (None, a) and target in (None, b)]
    fitting = fitting or [
        (a, b) for a, b in known if is_same_code(source or a, a) and is_same_code(target or b, b)
    ]
    if len(fitting) == 1:
        return fitting[0]
    offer = f"This model translates {listed(known)}"
    if fitting:
        raise InputError(f"{offer}. Choose with {' and '.join(names)}.")
    asked = zip(names, (source, target), strict=True)
    words = (f"{name} {value}".replace("= ", "=") for name, value in asked if value is not None)
    raise InputError(
        f"{offer}, so it cannot do {' '.join(words)}. "
        "Ask for one of those, or train a model for that direction."
    )
