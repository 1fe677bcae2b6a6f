"""The sizes of llama-quantize's files, which the recipes of the same names must not exceed.

llama-quantize gives most matrices one type, and some roles a wider one, by the layer's place in the model. This module
gives a lower bound: it leaves out what depends on an importance matrix, or on a particular model such as Mixtral.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from mxtile.formats.gguf.writer import gguf_size
from mxtile.formats.model import ModelFile, TensorInfo
from mxtile.formats.quant.stock_types import SUPER_BLOCK
from mxtile.formats.quant.table import F16, F32, Q8_0, WRITTEN_FORMATS, Format
from mxtile.formats.tokenizer import keys
from mxtile.recipes.planning.unrounded import unrounded_format
from mxtile.runtime.architectures.base import hyperparameters
from mxtile.runtime.architectures.conversion import EMBEDDING, HEAD, SECOND_EMBEDDING

ROLES = {"attn_v": "v", "attn_qkv": "v", "attn_q": "qk", "attn_k": "qk", "attn_output": "out", "ffn_down": "down"}
WITHOUT_SUPER_BLOCKS = {"q6_k": "q8_0", "q5_k": "q5_1", "q4_k": "q5_0"}
"""Its types for rows that are no multiple of 256. All narrower ones become as large as Q4_0."""
CERTAIN_KEYS = keys.TOKENS, keys.TOKEN_TYPES, keys.MERGES, keys.SCORES
"""The bulk of its header, whichever program converted the model."""


class Place(NamedTuple):
    layer: int
    """Counted among the `layers` that have a matrix in the same role."""
    layers: int
    shares_heads: bool
    """Whether four or more heads of queries share each head of values."""
    has_experts: bool

    @property
    def is_early(self) -> bool:
        return self.layer < self.layers // 8

    @property
    def is_favoured(self) -> bool:
        """The first and last eighth of the layers, and every third in between."""
        return self.is_early or self.layer >= 7 * self.layers // 8 or (self.layer - self.layers // 8) % 3 == 2


@dataclass(frozen=True)
class Namesake:
    file_type: int
    usual: str
    roles: Mapping[str, str] = field(default_factory=dict)
    """The types of the roles that differ in every layer."""
    exceptions: tuple[tuple[str, str, Callable[[Place], bool]], ...] = ()
    """A role, a type, and where the role has that type."""

    def _type(self, role: str, place: Place) -> str:
        found = (name for own, name, applies in self.exceptions if own == role and applies(place))
        return next(found, self.roles.get(role, "q6_k" if role == "head" else self.usual))

    def _format(self, role: str, place: Place, columns: int) -> Format:
        name = self._type(role, place)
        if columns % SUPER_BLOCK:
            name = "q8_0" if role == "head" else WITHOUT_SUPER_BLOCKS.get(name, "q4_0")
        return F16 if columns % Q8_0.block else WRITTEN_FORMATS[name]

    def file_bytes(self, model: ModelFile, matrices: Collection[str]) -> int:
        """The least size of its file for `model`, in which only `matrices` are quantized."""
        settings, formats = hyperparameters(model), {}
        heads = settings.count("attention.head_count")
        (kv_heads,) = settings.counts("attention.head_count_kv", 1, heads)  # It goes by the first layer's.
        traits = heads >= 4 * kv_heads > 0, settings.count("expert_count", 0, least=0) >= 4
        roles = {name: _role(model, name) for name in matrices}
        for role in set(roles.values()):
            layers = sorted({_layer(name) for name, own in roles.items() if own == role})
            for name in (name for name, own in roles.items() if own == role):
                place = Place(layers.index(_layer(name)), len(layers), *traits)
                formats[name] = self._format(role, place, model.tensors[name].shape[-1])
        stored = (
            (tensor, formats.get(name) or unrounded_format(tensor) or F32)
            for name, tensor in model.tensors.items()
            if tensor.weights
        )
        tensors = [TensorInfo(tensor.name, tensor.shape, format, format.layouts[0]) for tensor, format in stored]
        return gguf_size(
            {key: model.metadata[key] for key in CERTAIN_KEYS if key in model.metadata}, tensors, bare=True
        )


def _layer(name: str) -> int:
    return int(name.split(".")[1]) if name.startswith("blk.") else 0


def _role(model: ModelFile, name: str) -> str:
    if name in (HEAD, EMBEDDING, SECOND_EMBEDDING):
        return "embedding" if name != HEAD and HEAD in model.tensors else "head"
    return ROLES.get(name.split(".")[-2].removesuffix("_exps").removesuffix("_shexp"), "other")


def _shares_heads(place: Place) -> bool:
    return place.shares_heads


_FAVOURED = tuple((role, "q6_k", lambda place: place.is_favoured) for role in ("v", "down"))
_SMALL = {"head": "q5_k", "embedding": "iq3_s", "out": "iq3_s"}

NAMESAKES = {
    "q6_k": Namesake(18, "q6_k"),
    "q5_k_m": Namesake(17, "q5_k", {}, _FAVOURED),
    "q4_k_m": Namesake(15, "q4_k", {}, _FAVOURED),
    "q4_k_s": Namesake(
        14, "q4_k", {}, (("v", "q5_k", lambda at: at.layer < 4), ("down", "q5_k", lambda at: at.is_early))
    ),
    "q4_0": Namesake(2, "q4_0"),
    "iq4_nl": Namesake(25, "iq4_nl", {}, (("v", "q5_k", _shares_heads),)),
    "iq4_xs": Namesake(30, "iq4_xs", {}, (("v", "q5_k", _shares_heads),)),
    "q3_k_m": Namesake(
        12,
        "q3_k",
        dict.fromkeys(("v", "out", "down"), "q4_k"),
        (("v", "q5_k", lambda at: at.layer < 2), ("down", "q5_k", lambda at: at.layer < at.layers // 16)),
    ),
    "iq3_s": Namesake(26, "iq3_s", {}, (("v", "q4_k", _shares_heads),)),
    "iq3_xxs": Namesake(23, "iq3_xxs", _SMALL | {"qk": "iq2_s"}, (("v", "q4_k", _shares_heads),)),
    "q2_k": Namesake(10, "q2_k", dict.fromkeys(("v", "out", "down"), "q3_k"), (("v", "q4_k", _shares_heads),)),
    "iq2_s": Namesake(
        28,
        "iq2_xs",
        _SMALL | {"v": "iq3_s"},
        (("v", "q4_k", lambda at: at.shares_heads or at.has_experts), ("down", "iq3_s", lambda at: at.is_early)),
    ),
}
