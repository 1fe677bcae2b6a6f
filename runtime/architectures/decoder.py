"""The pieces that a decoder's op list is made of."""

import numpy as np

from mxtile.formats.arrays import Floats, Shape
from mxtile.formats.errors import MxtileError
from mxtile.formats.layouts import as_matrices
from mxtile.formats.model import INPUT_SCALE_SUFFIX, WEIGHT_SCALE_SUFFIX, ModelFile, Tensor, sibling_name
from mxtile.native import program as ops
from mxtile.native.program import Buffer, Op, Program, Target, Weight
from mxtile.runtime.architectures.base import hyperparameters
from mxtile.runtime.architectures.conversion import EMBEDDING, HEAD
from mxtile.runtime.architectures.dimensions import read_dimensions
from mxtile.runtime.architectures.rope import FACTORS, rope_frequencies, rope_score_scale


class Decoder:
    """Starts with the embedding; call `attention` and `feed_forward` for each layer, then `finish`."""

    def __init__(
        self, model: ModelFile, *, embedding_scale: float = 1.0, residual_scale: float = 1.0, interleaved: bool = True
    ) -> None:
        self.keys = hyperparameters(model)
        self.size = size = read_dimensions(self.keys)
        self._model, self._unused = model, dict.fromkeys(model.tensors)
        self._residual_scale = residual_scale
        self._epsilon = self.keys.number("attention.layer_norm_rms_epsilon")
        factors = self._optional_vector(FACTORS, size.head_size // 2)
        self._rope = ops.Rope(rope_frequencies(self.keys, size.head_size, factors), interleaved)

        queries, keys = size.heads * size.head_size, size.kv_heads * size.head_size
        self._stream, self._normed = Buffer("stream", size.width), Buffer("normed", size.width)
        self._heads = Buffer("query", queries), Buffer("key", keys), Buffer("value", keys)
        self._normed_heads = Buffer("normed query", queries), Buffer("normed key", keys)
        self._attended = Buffer("attended", queries)
        self._inner, self._router = Buffer("inner", size.inner), Buffer("router", size.experts)

        self._table = self._weight(EMBEDDING, self._find(EMBEDDING).shape[0], size.width)
        self._ops: list[Op] = [ops.Embed(self._stream, self._table, embedding_scale)]

    def _find(self, name: str) -> Tensor:
        if name not in self._model.tensors:
            raise MxtileError(f"{self._model.path} lacks the tensor {name}. Download or quantize it again")
        return self._model.tensors[name]

    def _take(self, name: str, shape: Shape) -> Tensor:
        tensor = self._find(name)
        if tensor.shape != shape:
            raise MxtileError(
                f"{self._model.path}: tensor {name} has shape {list(tensor.shape)}, but the file's hyperparameters "
                f"call for {list(shape)}. Download or quantize it again"
            )
        self._unused.pop(name, None)
        return tensor

    def _weight(self, name: str, *shape: int) -> Weight:
        tensor = self._take(name, shape)
        for suffix in (WEIGHT_SCALE_SUFFIX, INPUT_SCALE_SUFFIX):
            self._unused.pop(sibling_name(name, suffix), None)
        scales = self._model.scales(name)
        return Weight(name, tensor.format, tensor.layout, *as_matrices(shape), tensor.read(), *scales)

    def _vector(self, name: str, length: int) -> Floats:
        self._take(name, (length,))
        if not np.isfinite(values := self._model.values(name)).all():
            raise MxtileError(f"{self._model.path}: tensor {name} holds NaN or infinity. Get an intact copy")
        return values

    def _optional_vector(self, name: str, length: int) -> Floats | None:
        return self._vector(name, length) if name in self._model.tensors else None

    def _target(self, name: str, out: Buffer, source: Buffer) -> Target:
        weight = self._weight(name + ".weight", out.width, source.width)
        return Target(out, weight, self._optional_vector(name + ".bias", out.width))

    def _normalize(self, name: str) -> None:
        gain = self._vector(name + ".weight", self.size.width)
        self._ops.append(ops.Norm(self._normed, self._stream, gain, self._epsilon))

    def _add_to_stream(self, name: str, source: Buffer) -> None:
        target = self._target(name, self._stream, source)
        self._ops.append(ops.Project(source, (target,), self._residual_scale, accumulate=True))

    def attention(self, layer: int, *, scale: float | None = None, window: int = 0, head_norms: bool = False) -> None:
        block, size = f"blk.{layer}.", self.size
        self._normalize(block + "attn_norm")
        names = (block + name for name in ("attn_q", "attn_k", "attn_v"))
        targets = tuple(self._target(name, out, self._normed) for name, out in zip(names, self._heads, strict=True))
        self._ops.append(ops.Project(self._normed, targets))
        *inputs, value = self._heads
        if head_norms:
            for letter, out, source in zip("qk", self._normed_heads, inputs, strict=True):
                gain = self._vector(f"{block}attn_{letter}_norm.weight", size.head_size)
                self._ops.append(ops.Norm(out, source, gain, self._epsilon))
        query, key = self._normed_heads if head_norms else inputs
        scale = (size.head_size**-0.5 if scale is None else scale) * rope_score_scale(self.keys)
        heads = size.heads, size.kv_heads, size.head_size
        self._ops.append(ops.Attention(self._attended, query, key, value, *heads, scale, self._rope, window))
        self._add_to_stream(block + "attn_output", self._attended)
        if layer == size.layers - 1:  # From here on no token affects another.
            self._ops.append(ops.KeepOutputs(self._stream))

    def feed_forward(self, layer: int) -> None:
        """One network, or the experts if the model has any."""
        block, size = f"blk.{layer}.", self.size
        self._normalize(block + "ffn_norm")
        if size.experts:
            self._experts(block)
            return
        gate, up = (self._weight(f"{block}ffn_{part}.weight", size.inner, size.width) for part in ("gate", "up"))
        self._ops.append(ops.Gated(self._inner, self._normed, gate, up))
        self._add_to_stream(block + "ffn_down", self._inner)

    def _experts(self, block: str) -> None:
        size = self.size
        self._ops.append(ops.Project(self._normed, (self._target(block + "ffn_gate_inp", self._router, self._normed),)))
        gate = self._weight(block + "ffn_gate_exps.weight", size.experts, size.inner, size.width)
        up = self._weight(block + "ffn_up_exps.weight", size.experts, size.inner, size.width)
        down = self._weight(block + "ffn_down_exps.weight", size.experts, size.width, size.inner)
        buffers = self._stream, self._normed, self._router
        self._ops.append(ops.Experts(*buffers, gate, up, down, size.top_k, self._residual_scale))

    def finish(self, logit_scale: float = 1.0) -> Program:
        """Adds the head. A tensor that no op uses would be computed without, so it is an error."""
        self._normalize("output_norm")
        logits = Buffer("logits", self._table.rows)
        head = self._weight(HEAD, logits.width, self.size.width) if HEAD in self._model.tensors else self._table
        self._ops.append(ops.Project(self._normed, (Target(logits, head),), logit_scale))
        if self._unused:
            raise MxtileError(
                f"{self._model.path}: tensor {next(iter(self._unused))} has no place in the model as mxtile "
                "implements it. The file is damaged, or of a variant that is not supported"
            )
        return Program(tuple(self._ops), logits)
