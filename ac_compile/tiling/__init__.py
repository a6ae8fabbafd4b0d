"""Tiling and packing: offers candidate joint graphs, which are lifted and priced like the original.

`survey` finds the ops around a wide tensor by following its rows through the `rules` for single ops. `unroll`
copies such a region once for each tile, after `early` has moved its backward into the forward if it can.

A rule only has to be right for its own op, since whatever is read in another way is put together first. If
the op appears in backward passes, `linear` says in which operands it is linear. Random ops stay whole, so
each mask is the one that the untiled step would draw. test/tiling/test_tiled_programs.py holds every
candidate against the original, with at most twice its error against float64.

Gradients move to the forward only if they are a multiple of one incoming scalar, and none is in float16,
where it would underflow before the loss scale reached it. The whole step may then be `rolling` as a loop, if
its batch has a fixed size, and any number of turns costs the same wait. Other tiles are unrolled, so a
rewrite may add only about 1.25 times the graph's nodes. A dynamic dimension keeps two rows or more in a tile.
"""

from .bounds import TileSizes, guardable_sizes
from .offers import Candidate, candidates, notes
from .values import separate_values

__all__ = ["Candidate", "TileSizes", "candidates", "guardable_sizes", "notes", "separate_values"]
