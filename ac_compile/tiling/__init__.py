"""Tiling and packing: offers candidate joint graphs, which are lifted and priced like the original."""

from .offers import Candidate, candidates, notes
from .values import separate_values

__all__ = ["Candidate", "candidates", "notes", "separate_values"]
