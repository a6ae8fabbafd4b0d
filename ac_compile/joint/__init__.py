"""What the nodes of AOTAutograd's joint graph mean. Every other folder asks here, and keeps no analysis."""

from ._torch import aot, fakes, ops, symbols
from ._torch.dimensions import Dimension, declared_ranges, dimensions, fix_batch_size
from ._torch.ops import base_of, is_element, leaves, named_arguments
from .clean import clean
from .sizes import Sizes
from .tags import Tags, Wish

__all__ = [
    "Dimension",
    "Sizes",
    "Tags",
    "Wish",
    "aot",
    "base_of",
    "clean",
    "declared_ranges",
    "dimensions",
    "fakes",
    "fix_batch_size",
    "is_element",
    "leaves",
    "named_arguments",
    "ops",
    "symbols",
]
