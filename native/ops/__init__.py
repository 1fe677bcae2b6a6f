"""The ops that a forward pass is made of.

An op describes itself: what it reads and writes, the state that it keeps, and its cost. It also checks its operands'
shapes when it is made, so that no engine is handed sizes that disagree.
"""

from mxtile.native.ops.attention import Attention, Rope
from mxtile.native.ops.base import Activation, Op
from mxtile.native.ops.embedding import Embed
from mxtile.native.ops.experts import Experts, Route
from mxtile.native.ops.products import MAX_TARGETS, Gated, Project, ProjectHeads, Target
from mxtile.native.ops.recurrence import Convolution, DeltaNet, StateSpace
from mxtile.native.ops.tokenwise import Copy, Gate, KeepOutputs, Norm, Scale, SoftCap

__all__ = [
    "MAX_TARGETS",
    "Activation",
    "Attention",
    "Convolution",
    "Copy",
    "DeltaNet",
    "Embed",
    "Experts",
    "Gate",
    "Gated",
    "KeepOutputs",
    "Norm",
    "Op",
    "Project",
    "ProjectHeads",
    "Rope",
    "Route",
    "Scale",
    "SoftCap",
    "StateSpace",
    "Target",
]
