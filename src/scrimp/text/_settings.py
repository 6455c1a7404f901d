"""The settings that decide how text becomes tokens."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TextSettings:
    """The fields are named as their flags, and every default is filled in."""

    tokens: str
    vocab_size: int
    max_len: int
