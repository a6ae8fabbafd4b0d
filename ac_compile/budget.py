"""A budget: reading it as people write it, turning it into bytes, and whether a peak fits it."""

from __future__ import annotations

import math
import numbers
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

BudgetLike = int | float | str | None
LEAST_OFFLOAD = 2**12
"""A smaller number was meant as gigabytes."""

_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _letter in enumerate("kmgt", 1):
    # A bare letter could mean either, and the smaller reading is the safe one for a limit.
    _UNITS |= {_letter: 1000**_power, f"{_letter}b": 1000**_power}
    _UNITS |= {f"{_letter}i": 1024**_power, f"{_letter}ib": 1024**_power}
_AMOUNT = re.compile(r"\+?((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*(%|[a-z]*)")
_FORMS = 'Give bytes as an int, a size such as "6GiB" or "500 MB", a share such as "50%", "min" or "auto".'


@dataclass(frozen=True)
class Budget:
    """At most one of the fields is set. None of them: there is no budget."""

    nbytes: int | None = None
    share: Fraction | None = None
    """Of the peak with no budget and no tags."""
    lowest: bool = False
    auto: bool = False
    """What the device has free."""

    def __bool__(self) -> bool:
        return self != Budget()

    def in_bytes(self, usual: Callable[[], int], lowest: Callable[[], int], free: int = 0) -> int | None:
        """The first two give a step's peak with no budget, and its lowest. Both are dear to find."""
        if self.share:
            return max(int(usual() * self.share), 1)
        return lowest() if self.lowest else free if self.auto else self.nbytes


def fits(nbytes: int, limit: int | None) -> bool:
    return limit is None or nbytes <= limit


def parse_budget(value: object, *, allow_auto: bool = False) -> Budget:
    if value is None:
        return Budget()
    if isinstance(value, Budget):
        return value
    if isinstance(value, str):
        if (budget := _parse_text(value)).auto and not allow_auto:
            raise ValueError(
                f"budget={value!r} is read from the device as a step runs, which only ac_compile.compile and "
                'ac_compile.backend do. Here, give a size such as "6GiB".'
            )
        return budget
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"budget={value!r} is a {type(value).__name__}, not an amount of memory. {_FORMS}")
    if not math.isfinite(value):
        raise ValueError(f"budget={value!r} is not a finite amount. For no limit, pass budget=None.")
    return _parse_bare_number(float(value) if isinstance(value, float) else Fraction(value), value)  # type: ignore[call-overload]


def parse_offload(value: object) -> int:
    """In bytes. Zero turns it off."""
    if value is None or value is False or (type(value) is int and value == 0):
        return 0
    try:
        nbytes = parse_budget(value).nbytes
    except (TypeError, ValueError):
        nbytes = None
    if nbytes is None or nbytes < LEAST_OFFLOAD:
        error = ValueError if isinstance(value, (str, numbers.Real)) and value is not True else TypeError
        raise error(
            f"offload={value!r} is not an amount of host memory. Give what each process may use, as a size "
            'such as "64GiB" or as bytes, or None for no offload.'
        )
    return nbytes


def _parse_text(text: str) -> Budget:
    cleaned = unicodedata.normalize("NFKC", text).strip().lower()
    if cleaned in ("min", "auto"):
        return Budget(lowest=cleaned == "min", auto=cleaned == "auto")
    if re.search(r"\d,\d", cleaned):
        raise ValueError(
            f"budget={text!r} has a comma, which could be a decimal mark. Use a point, or no separator."
        )
    match = _AMOUNT.fullmatch(cleaned)
    if not match or (match[2] != "%" and match[2] not in _UNITS):
        cause = "is negative" if re.match(r"-\s*[\d.]", cleaned) else "is not an amount of memory"
        raise ValueError(f"budget={text!r} {cause}. {_FORMS}")
    amount, unit = Fraction(match[1].replace("_", "")), match[2]
    if not unit:
        return _parse_bare_number(amount if "." not in match[1] else float(amount), text)
    if amount * _UNITS.get(unit, 1) < (unit != "%") or amount == 0:
        raise ValueError(f'budget={text!r} leaves no memory at all. For the lowest peak, use "min".')
    return Budget(share=amount / 100) if unit == "%" else Budget(nbytes=int(amount * _UNITS[unit]))


def _parse_bare_number(amount: float | Fraction, given: object) -> Budget:
    if amount <= 0:
        raise ValueError(f'budget={given!r} is not above zero. For the lowest peak, use "min". {_FORMS}')
    if isinstance(amount, float) and amount <= 1:
        raise ValueError(
            f'budget={given!r} looks like a share, but a number means bytes. Write "{amount * 100:g}%".'
        )
    if isinstance(amount, float) and amount < 1000:
        raise ValueError(
            f'budget={given!r} has no unit, and a number means bytes. Write, say, "{amount:g}GiB".'
        )
    return Budget(nbytes=int(amount))
