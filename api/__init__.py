"""`quantize`, `repack`, `eval` and `run` as Python functions. Only these names stay valid in every release."""

from mxtile.api.files import Score, Written, evaluate, quantize, repack
from mxtile.api.generation import LoadedModel, Reply, Stream, load
from mxtile.system.errors import MxtileError

__all__ = [
    "LoadedModel",
    "MxtileError",
    "Reply",
    "Score",
    "Stream",
    "Written",
    "evaluate",
    "load",
    "quantize",
    "repack",
]
