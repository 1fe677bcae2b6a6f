"""Renames and rearranges a checkpoint's tensors into llama.cpp's, checking each shape against the configuration."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mxtile.formats import limits, rows
from mxtile.formats.arrays import Shape
from mxtile.formats.checkpoint.imported import as_stored, rearranged
from mxtile.formats.checkpoint.safetensors_file import StoredTensor
from mxtile.formats.model import Tensor
from mxtile.formats.settings import Settings
from mxtile.runtime.architectures.dimensions import Dimensions
from mxtile.runtime.architectures.rope import FACTORS, rope_factors
from mxtile.system.errors import MxtileError

if TYPE_CHECKING:
    from mxtile.formats.checkpoint.quantized_tensors import Entry

EMBEDDING = "token_embd.weight"
SECOND_EMBEDDING = "per_layer_token_embd.weight"
"""A table that layers read: Gemma 4's by token, or Qwen3.8-Flash-Next's by n-gram."""
HEAD = "output.weight"
DRAFT = "mtp."
"""The prefix of a draft (MTP) head's tensors in a checkpoint."""

_WRAPPERS = re.compile(r"^((model|language_model|text_model|backbone)\.)+")
_OTHER_MODALITIES = (
    "vision_",
    "visual.",
    "multi_modal_projector.",
    "connector.",
    "audio_tower.",
    "image_newline",
    "embed_vision.",
    "embed_audio.",
)
_DERIVED = "rotary_emb.inv_freq"

log = logging.getLogger(__name__)


class Conversion:
    """One checkpoint's conversion in progress. Source names omit the `model.` or `language_model.` prefix."""

    def __init__(
        self, config: Settings, keys: Mapping[str, Any], size: Dimensions, stored: Mapping[str, "Entry"]
    ) -> None:
        self.config, self.size, self._folder = config, size, config.path.parent
        self.keys = dict(keys)
        """The GGUF keys. An architecture can add those that depend on the tensors."""
        self.gain_offset = 0
        """The constant that the model adds to each norm weight, such as Gemma's 1. A GGUF holds the sums."""
        self.spelling: Mapping[str, str] = {}
        """What the checkpoint calls the parts of a name, where that differs from Llama's."""
        self._converted: dict[str, Tensor] = {}
        self._remaining: dict[str, Entry] = {}
        for tensor in stored.values():
            if (twin := self._remaining.setdefault(_WRAPPERS.sub("", tensor.name), tensor)) is not tensor:
                raise MxtileError(f"{self._folder} holds both {twin.name} and {tensor.name}. Remove one of them")

    @property
    def settings(self) -> Settings:
        return Settings(self.config.path, self.keys)

    def _spelled(self, name: str) -> str:
        return ".".join(self.spelling.get(part, part) for part in name.split("."))

    def has(self, name: str) -> bool:
        return self._spelled(name) in self._remaining

    def shape(self, name: str) -> Shape:
        return self._find(name).shape

    def is_quantized(self, name: str) -> bool:
        return not isinstance(self._find(name), StoredTensor)

    def leave_out(self, *prefixes: str) -> int:
        """Drops the tensors whose names begin so, and returns how many there were."""
        names = [name for name in self._remaining if name.startswith(prefixes)]
        for name in names:
            del self._remaining[name]
        return len(names)

    def leave_out_draft(self) -> None:
        """Drops a draft head, which lies under its own prefix or after the last layer."""
        declared = range(self.config.count("num_nextn_predict_layers", 0, least=0, limit=limits.LAYERS))
        if count := self.leave_out(DRAFT, *(f"layers.{self.size.layers + layer}." for layer in declared)):
            log.info("Leaving out the %d tensors of the draft head, which mxtile does not run for this model", count)

    @property
    def has_draft(self) -> bool:
        return any(name.startswith(DRAFT) for name in self._remaining)

    def layer_prefix(self, layer: int) -> str:
        """The prefix of a layer's tensors in the checkpoint. A draft head's layers are counted after the model's."""
        return f"layers.{layer}." if layer < self.size.layers else f"{DRAFT}layers.{layer - self.size.layers}."

    def _find(self, name: str) -> "Entry":
        if (name := self._spelled(name)) not in self._remaining:
            raise MxtileError(f"{self._folder} lacks the tensor {name}, which its config calls for. Download it again")
        return self._remaining[name]

    def take(self, name: str, shape: Shape) -> Tensor:
        stored = self._find(name)
        tensor = stored.open()
        if tensor.shape != shape:
            raise MxtileError(
                f"{stored.path}: tensor {stored.name} has shape {list(stored.shape)}, but {self.config.path.name} "
                f"calls for {list(shape)}. Use the config that belongs to these weights"
            )
        del self._remaining[self._spelled(name)]
        return tensor

    def integers(self, name: str, length: int) -> NDArray[np.uint64]:
        """Takes a vector of 64-bit integers. A dry run has no data, and gets zeros."""
        if not isinstance(stored := self._find(name), StoredTensor) or (stored.dtype, stored.shape) != (
            "I64",
            (length,),
        ):
            raise MxtileError(f"{stored.path}: tensor {stored.name} should hold {length} integers. Get an intact copy")
        del self._remaining[self._spelled(name)]
        return stored.integers() if stored.path.exists() else np.zeros(length, np.uint64)

    def put(self, name: str, tensor: Tensor) -> None:
        self._converted[name] = replace(tensor, name=name)

    def rename(self, source: str, name: str, *shape: int) -> None:
        self.put(name, self.take(source, shape))

    def gain(self, source: str, name: str, length: int, factor: float = 1.0) -> None:
        """Converts a norm's weight: adds `gain_offset`, then multiplies by `factor`."""
        tensor, offset = self.take(source, (length,)), self.gain_offset
        self.put(
            name, rows.mapped(tensor, lambda values: (values + offset) * factor) if offset or factor != 1 else tensor
        )

    def norm(self, layer: int, source: str, name: str) -> None:
        self.gain(f"{self.layer_prefix(layer)}{source}.weight", f"blk.{layer}.{name}.weight", self.size.width)

    def embedding_and_head(self, norm: str | None = "norm", stored_norm: str = "output_norm") -> None:
        """Converts the embedding, any final norm, and the head unless it repeats a tied embedding."""
        table, head = "embed_tokens.weight", "lm_head.weight"
        tied = self.config.flag("tie_word_embeddings", True)
        if tied and self.has(head) and not self.has(table):
            table = head
        stored_rows = next(iter(self._find(table).shape), None)
        shape = (self.config.count("vocab_size", stored_rows, limit=limits.VOCABULARY), self.size.width)
        self.rename(table, EMBEDDING, *shape)
        if norm:
            self.gain(norm + ".weight", stored_norm + ".weight", self.size.width)
        if self.has(head) or not tied:
            declared = self.config.flag("tie_word_embeddings", False)
            downloaded = self._find(head).path.exists()
            own = self.take(head, shape)
            if not declared:
                self.put(HEAD, own)
            elif downloaded and not rows.same_values(own, self._converted[EMBEDDING]):
                log.warning("%s differs from the embedding that the config ties it to, so it is kept", own.name)
                self.put(HEAD, own)

    def rope_factors(self) -> None:
        if (factors := rope_factors(self.config, self.size.head_size)) is not None:
            self.put(FACTORS, rows.from_values(FACTORS, factors))

    def attention(
        self,
        layer: int,
        *,
        interleaved: bool = True,
        biased: str | None = None,
        gated: bool = False,
        normed: bool = True,
        letters: str = "qkvo",
        size: Dimensions | None = None,
    ) -> None:
        """Converts attention, and its norm if `normed`. `interleaved` permutes Q and K for RoPE on adjacent pairs.

        `biased` has the letters of the projections with a bias; by default all or none, as the config says.
        If `gated`, Q also has the rows of a gate. `letters` are those of the projections that the layer has.
        """
        biased = "qkvo" * self.config.flag("attention_bias", False) if biased is None else biased
        source, block, size = self.layer_prefix(layer), f"blk.{layer}.", size or self.size
        queries, keys = size.heads * size.head_size, size.kv_heads * size.head_size
        if normed:
            self.norm(layer, "input_layernorm", "attn_norm")
        for letter, name, outputs, inputs in (
            ("q", "attn_q", queries * (1 + gated), size.width),
            ("k", "attn_k", keys, size.width),
            ("v", "attn_v", keys, size.width),
            ("o", "attn_output", size.width, queries),
        ):
            if letter not in letters:
                continue
            shapes: dict[str, Shape] = {"weight": (outputs, inputs)}
            if letter in biased:
                shapes["bias"] = (outputs,)
            for part, shape in shapes.items():
                tensor = self.take(f"{source}self_attn.{letter}_proj.{part}", shape)
                if interleaved and letter in "qk":
                    tensor = rearranged(partial(rows.interleave_heads, head_size=size.head_size), tensor)
                self.put(f"{block}{name}.{part}", tensor)

    def qk_norms(self, layer: int, *, query_factor: float = 1.0, whole: bool = False) -> None:
        """Converts the norms of Q and K, which span one head or, if `whole`, all heads."""
        for letter, heads, factor in (("q", self.size.heads, query_factor), ("k", self.size.kv_heads, 1.0)):
            source, length = f"self_attn.{letter}_norm.weight", self.size.head_size * (heads if whole else 1)
            self.gain(self.layer_prefix(layer) + source, f"blk.{layer}.attn_{letter}_norm.weight", length, factor)

    def finish(self) -> dict[str, Tensor]:
        """The converted tensors. One that was not taken is an error, unless text generation cannot depend on it."""
        foreign = {name for name in self._remaining if name.startswith(_OTHER_MODALITIES)}
        unknown = [
            stored for name, stored in self._remaining.items() if name not in foreign and not name.endswith(_DERIVED)
        ]
        if unknown:
            others = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
            raise MxtileError(
                f"{unknown[0].path}: the model that {self.config.path.name} describes has no place for tensor "
                f"{unknown[0].name}{others}. Check that the config belongs to these weights"
            )
        if foreign:
            log.info("Leaving out %d vision or audio tensors; only the language model is kept", len(foreign))
        return {stored.name: stored for tensor in self._converted.values() for stored in as_stored(tensor)}
