"""The error for a budget that cannot be met."""

from __future__ import annotations

from collections.abc import Sequence


class BudgetError(RuntimeError):
    """No schedule fits the budget. `floor` is a budget, in bytes, that does succeed."""

    def __init__(self, message: str, floor: int) -> None:
        super().__init__(message)
        self.floor = floor

    def __reduce__(self) -> tuple[type[BudgetError], Sequence[object]]:
        return type(self), (str(self), self.floor)
