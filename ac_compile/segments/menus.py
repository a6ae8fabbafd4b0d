"""The few plans that serve a dynamic graph at every size.

Code for dynamic sizes runs at any of them, and need only be measured again. So a few plans are searched for
and compiled once, at the first sizes. For any other batch the solver only changes how many calls get each.
"""

from __future__ import annotations

from ..graph import Caps, Code, Limits


class Menu:
    """For one graph. It also takes in the codes that were made because none of its own would fit."""

    def __init__(self) -> None:
        self.sizes: Caps = ()
        """At which its plans are searched for."""
        self.asked: dict[bool, list[Limits]] = {}
        """What they answer, by whether the graph is the last of its step."""
        self.answers: dict[Limits, Code] = {}
        self.codes: list[Code] = []

    def add(self, limits: Limits, caps: Caps, code: Code) -> None:
        if not self.codes:
            self.sizes = caps
        # A code that was measured at other sizes shares `at` with its original.
        if all(code.at is not known.at for known in self.codes):
            self.codes.append(code)
        self.answers.setdefault(limits, code)
