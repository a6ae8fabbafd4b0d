"""The error for a budget that cannot be met."""

from __future__ import annotations

from collections.abc import Sequence

from .plan import Plan, format_bytes, tensor_table


class BudgetError(RuntimeError):
    """A `RuntimeError` for a budget that cannot be met.

    Attributes:
        floor: A budget that succeeds, in bytes.
    """

    def __init__(self, message: str, floor: int) -> None:
        super().__init__(message)
        self.floor = floor

    def __reduce__(self) -> tuple[type[BudgetError], Sequence[object]]:
        return type(self), (str(self), self.floor)


def budget_error(lowest: Plan) -> BudgetError:
    assert lowest.budget is not None
    lines = [
        f"A budget of {format_bytes(lowest.budget)} ({lowest.budget} bytes) cannot be met: the lowest "
        f"peak found is {format_bytes(lowest.peak)} ({lowest.peak} bytes). Held at that peak:",
        *tensor_table(lowest.at_peak),
        *(f"Note: {note}." for note in lowest.notes),
        # Accelerate's auto_find_batch_size knows an error by the last three words.
        f'Use budget={lowest.peak} or more, budget="min", or a smaller batch. '
        "Within this budget the step is out of memory.",
    ]
    return BudgetError("\n".join(lines), lowest.peak)
