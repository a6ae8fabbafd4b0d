"""From AOTAutograd's joint graph to the planner's Problem.

`facts` settles what may repeat and what may be saved. `build` then makes an op for each node that allocates,
with views and folded ops `derived` wherever they are read, and sizes from `memory`.
"""

from .build import Lifted, Target, lift

__all__ = ["Lifted", "Target", "lift"]
