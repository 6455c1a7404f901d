"""Where the lines of a table that is read whole end."""

from scrimp.text._reading import LONGEST_LINE


def line_ending(text: str) -> str:
    """Return the character at which `read_lines` ends a line of this text."""
    start = text[:LONGEST_LINE]
    return "\r" if "\r" in start and "\n" not in start else "\n"
