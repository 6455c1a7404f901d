"""Building HTML safely: every string is escaped unless it is `Markup`."""

from html import escape


class Markup(str):
    """A string of HTML that `tag` does not escape."""

    __slots__ = ()


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """Return an HTML element, escaping attribute values and any child that is not `Markup`.

    In an attribute's name, a trailing underscore is dropped and the others become hyphens.
    """
    spelled = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
    )
    inside = "".join(map(_escaped, children))
    return Markup(f"<{name}{spelled}>{inside}</{name}>")


def _escaped(child: object) -> str:
    return child if isinstance(child, Markup) else escape(str(child))
