"""The ops that a forward pass is made of.

An op describes itself: what it reads and writes, the state that it keeps, and its cost. It also checks its operands'
shapes when it is made, so that no engine is handed sizes that disagree.
"""

from mxtile.native.ops.attention import BLOCK_SIZES, Attention, Indexer, Rope
from mxtile.native.ops.base import Activation, Op
from mxtile.native.ops.embedding import Embed, EmbedNgrams
from mxtile.native.ops.experts import Experts, Route
from mxtile.native.ops.products import Gated, Project, ProjectHeads, Target
from mxtile.native.ops.recurrence import Convolution, DeltaNet, StateSpace
from mxtile.native.ops.streams import Inject, MatchStreams, MixStreams
from mxtile.native.ops.tokenwise import Copy, Gate, KeepOutputs, Norm, Scale, SoftCap

__all__ = [
    "BLOCK_SIZES",
    "Activation",
    "Attention",
    "Convolution",
    "Copy",
    "DeltaNet",
    "Embed",
    "EmbedNgrams",
    "Experts",
    "Gate",
    "Gated",
    "Indexer",
    "Inject",
    "KeepOutputs",
    "MatchStreams",
    "MixStreams",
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
