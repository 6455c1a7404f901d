"""Writing one cell of a worksheet."""

from html import escape

from scrimp.text._reading import fault
from scrimp.text.tabular._cell_values import escaped

_LONGEST_CELL = 32_767


def cell_xml(text: str, address: str, style: int = 0, prefix: str = "") -> bytes:
    """Return a cell that holds its own text, which is never a formula.

    It is ASCII, so it fits in whatever encoding the sheet declares.
    """
    styled = f' s="{style}"' if style else ""
    string = f'<{prefix}t xml:space="preserve">{escape(escaped(text), quote=False)}</{prefix}t>'
    opening = f'<{prefix}c r="{address}"{styled} t="inlineStr">'
    cell = f"{opening}<{prefix}is>{string}</{prefix}is></{prefix}c>"
    return cell.encode("ascii", "xmlcharrefreplace")


def require_fit(text: str, what: str, where: str, line: int) -> None:
    """Refuse a text that Excel would cut. It counts a character such as an emoji twice."""
    if len(text.encode("utf-16-le", "surrogatepass")) // 2 > _LONGEST_CELL:
        raise fault(
            where,
            line,
            f"{what} has over {_LONGEST_CELL:,} characters, the most that a workbook's cell holds. "
            "Split the text, or give --output a .csv file.",
        )
