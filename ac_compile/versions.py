"""This package's version, and those of torch whose private interfaces it has been checked against."""

from __future__ import annotations

import re

import torch

__version__ = "0.3.0"
OLDEST, NEWEST = (2, 11), (2, 14)


def require_supported(version: str = torch.__version__) -> None:
    found = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if not OLDEST <= found <= NEWEST:
        oldest, newest = (".".join(map(str, bound)) for bound in (OLDEST, NEWEST))
        raise ImportError(
            f"ac_compile supports torch {oldest} to {newest}, but this is torch {version}. It relies on "
            f"interfaces that change between releases. Install one of those: pip install 'torch=={newest}.*'"
        )


require_supported()  # The package imports this first, before any private interface can fail to load.
