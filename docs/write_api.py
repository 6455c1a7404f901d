"""Write api.md from the public signatures and docstrings: python docs/write_api.py

Annotations are left out, because their text depends on the versions of Python and torch.
"""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from docstring_parser import Docstring, DocstringStyle, parse

import scrimp
from scrimp.memory._meter import Usage
from scrimp.memory._workspace import Workspace
from scrimp.tasks._result import TrainResult
from scrimp.tasks.translation.inference._lines import Hypothesis
from scrimp.train_step import StepPlan

MODULES = (scrimp, scrimp.nn, scrimp.sparse)
RETURNED = (Hypothesis, StepPlan, TrainResult, Usage, Workspace)
HEAD = """# API reference

`make docs` generates this page from the docstrings. [The library](library.md) has examples,
and [the plug-ins](plug-ins.md) have their own page.
"""
RETURNED_HEAD = """## Returned types

scrimp creates these objects and returns them. You do not import or construct them.
"""
SETTINGS = "Its keyword arguments are [the flags of `scrimp train`](flags.md#scrimp-train).\n"
WIDTH = 100


class Entry(NamedTuple):
    """A function, class, method or property that has its own heading on the page."""

    name: str
    thing: Any
    owner: type | None = None  # the class of a method or a property

    @property
    def doc(self) -> Docstring:
        """The entry's own docstring. An inherited docstring could be torch's."""
        return parse(inspect.cleandoc(self.thing.__doc__ or ""), DocstringStyle.GOOGLE)

    @property
    def signature(self) -> inspect.Signature | None:
        """The signature without `self`, or None if users do not call the entry."""
        function, bound = self.thing, self.owner is not None and inspect.isfunction(self.thing)
        if self.owner is not None:
            member = inspect.getattr_static(self.owner, self.name.rpartition(".")[2])
            bound = bound and not isinstance(member, staticmethod)
        elif inspect.isclass(function):
            # The last two come from their `load`.
            if function in (*RETURNED, scrimp.Translator, scrimp.Generator):
                return None
            function, bound = own_members(function).get("__init__"), True
        if not callable(function):
            return None
        whole = inspect.signature(function)
        return whole.replace(parameters=list(whole.parameters.values())[bound:])


def own_members(cls: type) -> dict[str, Any]:
    """Return what a class defines, or inherits from another of scrimp's classes."""
    bases = [base for base in reversed(cls.__mro__) if base.__module__.startswith("scrimp.")]
    return {name: member for base in bases for name, member in vars(base).items()}


def with_members(name: str, thing: Any) -> Iterator[Entry]:
    """Yield a function, or a class and then its public methods and properties."""
    yield Entry(name, thing)
    if inspect.isclass(thing):
        for key, member in sorted(own_members(thing).items()):
            is_code = inspect.isfunction(member) or isinstance(
                member, property | cached_property | classmethod | staticmethod
            )
            if is_code and (key == "__call__" or not key.startswith("_")):
                yield Entry(f"{name}.{key}", getattr(thing, key), thing)


def sections() -> dict[str, list[Entry]]:
    """Return the entries of the page, under the text that begins each section."""
    found: dict[str, list[Entry]] = {}
    for module in MODULES:
        found[f"## {module.__name__}\n"] = [
            entry
            for name in module.__all__
            if not inspect.ismodule(thing := getattr(module, name))
            for entry in with_members(f"{module.__name__}.{name}", thing)
        ]
    found[RETURNED_HEAD] = [entry for cls in RETURNED for entry in with_members(cls.__name__, cls)]
    return found


def call(name: str, signature: inspect.Signature) -> str:
    """Return a signature as a code block, with a parameter on each line if it is long."""
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text = name + str(inspect.Signature(bare))
    if len(text) > WIDTH:
        listed = re.sub(r", (?=[*/]|\w+(?:=|,|$))", ",\n    ", text[len(name) + 1 : -1])
        text = f"{name}(\n    {listed},\n)"
    return f"```text\n{text}\n```\n"


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def table(heading: str, rows: list[tuple[str | None, str | None]]) -> Iterator[str]:
    if rows:
        cells = [(name, one_line(text).replace("|", r"\|")) for name, text in rows]
        lines = [f"| `{name}` | {text} |" for name, text in cells]
        yield "\n".join([f"| {heading} | Description |", "|---|---|", *lines, ""])


def described(doc: Docstring, section: str) -> list[tuple[str | None, str | None]]:
    """Return the names and descriptions in a docstring's "param" or "attribute" section."""
    return [(each.arg_name, each.description) for each in doc.params if each.args[0] == section]


def blocks(entry: Entry) -> Iterator[str]:
    doc, signature, is_config = entry.doc, entry.signature, entry.thing is scrimp.TrainConfig
    yield f"{'####' if entry.owner else '###'} `{entry.name}`\n"
    if is_config:
        yield f"```text\n{entry.name}(**settings)\n```\n"
    elif signature is not None:
        yield call(entry.name.rpartition(".")[2] if entry.owner else entry.name, signature)
    if doc.description:
        yield f"{doc.description.strip()}\n"
    if is_config:
        yield SETTINGS
    else:
        yield from table("Parameter", described(doc, "param") if signature is not None else [])
        yield from table("Attribute", described(doc, "attribute"))
    for result in doc.many_returns:
        # The parser takes any text before a colon for a type.
        text = ": ".join(filter(None, [result.type_name, result.description]))
        yield f"**{'Yields' if result.is_generator else 'Returns'}:** {one_line(text)}\n"
    yield from table("Raises", [(each.type_name, each.description) for each in doc.raises])
    for example in doc.examples:
        yield f"```text\n{example.description}\n```\n"


def page() -> str:
    parts = [HEAD]
    for head, entries in sections().items():
        parts += [head, *(block for entry in entries for block in blocks(entry))]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), "utf-8")
