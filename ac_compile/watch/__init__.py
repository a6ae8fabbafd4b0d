"""What a step really did. A `Recording` takes notes in the forward, and a `Footprint` adds them up."""

from ._torch import parallel, watching
from .backward import footprint_of, forward_peak
from .culprits import eager_tensors
from .footprint import Footprint, Place
from .functions import Functions
from .gradients import Gradients
from .pending import Pending
from .recording import Recording, reachable
from .repeats import Shares, Span, TapeLog
from .sharded import ShardedUnit, Sharding, sharding_among, sharding_of
from .twins import Original, Tally, Twins

__all__ = [
    "Footprint",
    "Functions",
    "Gradients",
    "Original",
    "Pending",
    "Place",
    "Recording",
    "ShardedUnit",
    "Sharding",
    "Shares",
    "Span",
    "Tally",
    "TapeLog",
    "Twins",
    "eager_tensors",
    "footprint_of",
    "forward_peak",
    "parallel",
    "reachable",
    "sharding_among",
    "sharding_of",
    "watching",
]
