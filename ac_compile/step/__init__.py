"""A step as plain numbers, and every decision about them. Nothing here imports torch.

An `Outline` lists a step's segments, each of which offers options. The `solver` picks one for each, which
makes a `StepPlan`. A `History` says which outline the next step is likely to have, and `verdict` what becomes
of a step that is over its `Limit`.
"""

from . import binomial, solver, verdict
from .history import Call, History, Memory, Precedent, Tracing, growth_of, tightest
from .limit import Limit
from .outline import Fixed, Host, Offer, Option, Outline, Room, Segment, Uncompiled
from .plan import Remaking, StepPlan

__all__ = [
    "Call",
    "Fixed",
    "History",
    "Host",
    "Limit",
    "Memory",
    "Offer",
    "Option",
    "Outline",
    "Precedent",
    "Remaking",
    "Room",
    "Segment",
    "StepPlan",
    "Tracing",
    "Uncompiled",
    "binomial",
    "growth_of",
    "solver",
    "tightest",
    "verdict",
]
