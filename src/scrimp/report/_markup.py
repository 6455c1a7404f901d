"""HTML in which text stays text: only what `tag` made is taken as markup."""

from html import escape


class Markup(str):
    __slots__ = ()


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """An attribute's underscores become hyphens, and one at its end is dropped."""
    spelled = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
    )
    inside = "".join(c if isinstance(c, Markup) else escape(str(c)) for c in children)
    return Markup(f"<{name}{spelled}>{inside}</{name}>")
