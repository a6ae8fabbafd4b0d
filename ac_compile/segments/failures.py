"""What could not be compiled, and why. It then runs uncompiled, which costs speed and not the run."""

from __future__ import annotations

from dataclasses import dataclass

from ..plan import printable

# Inductor's errors for a machine on which it can build nothing.
_NO_COMPILER = ("InvalidCxxCompiler", "TritonMissing", "GPUTooOldForTriton", "Failed to find C compiler")
LONGEST_CAUSE = 300
"""Characters. A compiler's error may list its whole source."""


@dataclass(frozen=True)
class Failure:
    what: str
    cause: str

    @classmethod
    def of(cls, what: str, error: BaseException) -> Failure:
        error = getattr(error, "inner_exception", error)
        first_line = next(iter(str(error).strip().splitlines()), "")
        return cls(what, printable(f"{type(error).__name__}: {first_line}"[:LONGEST_CAUSE]))

    @property
    def is_the_machines(self) -> bool:
        """Nothing else would compile either."""
        return any(word in self.cause for word in _NO_COMPILER)


class CannotCompile(Exception):
    """Is raised before anything has run."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.cause)
        self.failure = failure
