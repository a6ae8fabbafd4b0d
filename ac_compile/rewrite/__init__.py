"""Tiling and packing: offers candidate joint graphs, which are lifted and priced like the original."""

from ac_compile.rewrite.offers import Candidate, candidates, notes

__all__ = ["Candidate", "candidates", "notes"]
