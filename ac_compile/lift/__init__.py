"""From AOTAutograd's joint graph to the planner's Problem."""

from ..joint.clean import clean
from ..joint.tags import Tags
from .build import Lifted, Target, lift

__all__ = ["Lifted", "Tags", "Target", "clean", "lift"]
