"""What translating and exporting both need from a finished run."""

from scrimp.checkpoint._saving import load
from scrimp.distributed._group import ALONE
from scrimp.errors import InputError
from scrimp.models._model import Model
from scrimp.text._parallel import listed
from scrimp.text._sources import Direction
from scrimp.translation.run._folder import FOREIGN_FILE, RunFolder


def pick_direction(
    known: list[Direction], source: str | None, target: str | None, names: tuple[str, str]
) -> Direction:
    """`names` are how the caller spells the two arguments."""
    fitting = [(a, b) for a, b in known if source in (None, a) and target in (None, b)]
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        raise InputError(
            f"This model translates {listed(known)}. Choose with {' and '.join(names)}."
        )
    asked = zip(names, (source, target), strict=True)
    words = " ".join(
        f"{name} {value}".replace("= ", "=") for name, value in asked if value is not None
    )
    raise InputError(
        f"This model translates {listed(known)}, so it cannot do {words}. "
        "Ask for one of those, or train a model for that direction."
    )


def load_weights(folder: RunFolder, model: Model) -> float:
    """Fill the model, and return the length ratio of its training text."""
    ratio = folder.model_metadata().get("length_ratio")
    load(folder.model, model.weights.saved(), ALONE, FOREIGN_FILE)
    return ratio if isinstance(ratio, float) and 0 < ratio < 2**17 else 1.0
