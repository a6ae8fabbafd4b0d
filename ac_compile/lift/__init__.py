"""From AOTAutograd's joint graph to the planner's Problem."""

from .build import Lifted, Target, lift
from .clean import clean
from .tags import Tags

__all__ = ["Lifted", "Tags", "Target", "clean", "lift"]
