"""Tiling and packing: offers candidate joint graphs, which are lifted and priced like the original.

`survey` finds the ops around a wide tensor by following its rows through the `rules` for single ops. `unroll`
copies such a region once for each tile, after `early` has moved its backward into the forward if it can.
"""

from .bounds import TileSizes, guardable_sizes
from .offers import Candidate, candidates, notes
from .values import separate_values

__all__ = ["Candidate", "TileSizes", "candidates", "guardable_sizes", "notes", "separate_values"]
