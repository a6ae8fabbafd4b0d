"""Writes docs/reference.md from the docstrings and the command's parser, as plain Markdown."""

from __future__ import annotations

import argparse
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

import ac_compile
from ac_compile.report import data, options

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
FIRST = "compile", "backend", "summary", "Summary", "record_plans", "Plan", "BudgetError", "explain", "Report"


def public() -> dict[str, Any]:
    """`ac_compile.testing` and `__version__` have no entry of their own."""
    found = {name: getattr(ac_compile, name) for name in dict.fromkeys([*FIRST, *ac_compile.__all__])}
    found |= {f"testing.{name}": getattr(ac_compile.testing, name) for name in ac_compile.testing.__all__}
    return {name: value for name, value in found.items() if callable(value)}


def sections(value: Any) -> dict[str, Any]:
    parsed = griffe.Docstring(inspect.getdoc(value) or "").parse("google", warnings=False)
    return {section.kind.value: section.value for section in parsed}


def signature(value: Any) -> str:
    whole = inspect.signature(value)
    plain = [each.replace(annotation=each.empty) for each in whole.parameters.values() if each.name != "self"]
    return str(inspect.Signature(plain)).replace("=Ellipsis", "")


def entry(name: str, value: Any) -> Iterator[str]:
    found = sections(value)
    yield f"## {name}"
    if "attributes" not in found:
        yield f"`{name}{signature(value)}`"
    yield found["text"]
    items = [(each.name, each.description) for each in found.get("parameters", found.get("attributes", []))]
    methods = vars(value).items() if value is ac_compile.Report else ()
    items += [(f"{key}{signature(each)}", each.__doc__) for key, each in methods if not key.startswith("_")]
    yield listed(items)
    yield from (f"Returns: {one_line(each.description)}" for each in found.get("returns", []))
    errors = (f"Raises `{each.annotation}`: {one_line(each.description)}" for each in found.get("raises", []))
    yield " ".join(errors)


def command() -> Iterator[str]:
    (commands,) = (each for each in options.parser()._actions if isinstance(each, argparse._SubParsersAction))
    plan = commands.choices["plan"]
    yield "## ac-compile plan"
    yield f"{plan.description} Its {plan.epilog}. `ac-compile --version` prints `ac_compile.__version__`."
    flags = (each for each in plan._actions if each.dest != "help")
    yield listed([(", ".join(each.option_strings) or each.metavar, each.help % {}) for each in flags])
    yield "## JSON keys"
    yield "Of `--json` and `Report.to_json`. Sizes are in bytes, and times in units of the fastest step."
    yield listed(list(data.KEYS.items()))


def listed(items: list[tuple[str, str]]) -> str:
    return "\n".join(
        f"- `{re.sub(r', (?![^(]*[)])', '`, `', name)}`: {one_line(text)}" for name, text in items
    )


def one_line(text: str) -> str:
    return " ".join(text.split())


def page() -> str:
    head = (
        "# Reference",
        "Each name is in `ac_compile`. `make docs` writes this page, and `help()` adds examples.",
    )
    entries = (part for name, value in public().items() for part in entry(name, value))
    return "\n\n".join(filter(None, (*head, *entries, *command()))) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
