"""What an inline code of TMX or XLIFF becomes in training text."""

import re

_USUAL = re.compile(r"(?:%\S{1,80}|\$?\{+[^{}\\]{0,80}\}+|</?\w[^<>]{0,200}>|&#?\w{1,32};)+")


def as_placeholder(native: str, number: int) -> str:
    """Return the original file's own placeholder or tag if it is a usual one, or else `{N}`."""
    return native if _USUAL.fullmatch(native := native.strip()) else f"{{{number}}}"
