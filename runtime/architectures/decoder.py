"""Builds a decoder's list of ops from attention and feed-forward blocks."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from mxtile.formats import limits
from mxtile.formats.arrays import Floats
from mxtile.formats.model import ModelFile
from mxtile.native import ops
from mxtile.native.operands import Buffer
from mxtile.native.ops import Activation, Op, Target
from mxtile.native.program import Program
from mxtile.runtime.architectures.base import hyperparameters
from mxtile.runtime.architectures.conversion import EMBEDDING, HEAD
from mxtile.runtime.architectures.dimensions import read_dimensions
from mxtile.runtime.architectures.fused import GATE_UP, PARTS, QKV
from mxtile.runtime.architectures.rope import FACTORS, attention_factor, rope_frequencies, rope_magnitude, rotated_size
from mxtile.runtime.architectures.tensors import Tensors


class Decoder:
    """Starts with the embedding; call `attention` and `feed_forward` for each layer, then `finish`.

    Tensors are named without their `.weight`.
    """

    def __init__(
        self,
        model: ModelFile,
        *,
        embedding_scale: float = 1.0,
        residual_scale: float = 1.0,
        interleaved: bool = True,
        partial_rope: bool = False,
        draft: bool = False,
    ) -> None:
        """With `draft` it builds the model's draft head, whose tensors are otherwise ignored."""
        self.keys = hyperparameters(model)
        self.size = size = read_dimensions(self.keys)
        drafting = model.draft_tensors
        self.tensors = Tensors(model, (name for name in model.tensors if (name in drafting) == draft))
        self._residual_scale = residual_scale
        self._epsilon = self.keys.number("attention.layer_norm_rms_epsilon")
        rotated = rotated_size(self.keys, size.head_size, partial_rope)
        factors = self.tensors.optional_values(FACTORS, rotated // 2)
        self._rope = ops.Rope(rope_frequencies(self.keys, rotated, factors), interleaved)

        self._buffers: dict[tuple[str, int], Buffer] = {}
        self.stream = self.buffer("stream", size.width)
        vocabulary = limits.VOCABULARY.check(self.tensors.shape(EMBEDDING)[0], model.path)
        self._table = self.tensors.weight(EMBEDDING, vocabulary, size.width)
        self.ops: list[Op] = [ops.Embed(self.stream, self._table, embedding_scale)]
        self._stage_starts: list[int] = []

    def buffer(self, name: str, width: int) -> Buffer:
        """The buffer of this name and width, which all layers share."""
        return self._buffers.setdefault((name, width), Buffer(name, width))

    def target(self, name: str, out: Buffer, source: Buffer) -> Target:
        weight = self.tensors.weight(name + ".weight", out.width, source.width)
        return Target(out, weight, self.tensors.optional_values(name + ".bias", out.width))

    def project(self, source: Buffer, block: str, widths: Mapping[str, int]) -> list[Buffer]:
        """Multiplies `source` by each of the block's tensors named in `widths`, in one op."""
        targets = tuple(self.target(block + name, self.buffer(name, width), source) for name, width in widths.items())
        self.ops.append(ops.Project(source, targets))
        return [target.out for target in targets]

    def project_stacked(self, source: Buffer, block: str, stacks: Mapping[str, Mapping[str, int]]) -> list[Buffer]:
        """Like `project`, for groups of tensors. A file may fuse a group into one tensor, under the group's name."""
        widths: dict[str, int] = {}
        for name, parts in stacks.items():
            widths |= {name: sum(parts.values())} if f"{block}{name}.weight" in self.tensors else parts
        targets = {name: self.target(block + name, self.buffer(name, width), source) for name, width in widths.items()}
        for name in stacks.keys() & targets.keys():
            if targets[name].bias is None and any(f"{block}{part}.bias" in self.tensors for part in stacks[name]):
                biases = [self.tensors.values(f"{block}{part}.bias", width) for part, width in stacks[name].items()]
                targets[name] = replace(targets[name], bias=np.concatenate(biases))
        self.ops.append(ops.Project(source, tuple(targets.values())))
        found: list[Buffer] = []
        for name, target in targets.items():
            if name in stacks:
                sizes = stacks[name].values()
                found += map(partial(self.part, target.out), accumulate(sizes, initial=0), sizes)
            else:
                found.append(target.out)
        return found

    def normalize(
        self, name: str, source: Buffer | None = None, run: int | None = None, factors: float | Floats = 1.0
    ) -> Buffer:
        """Adds an RMS norm of `source` (default: the residual stream), per `run` values. `factors` scale the gain."""
        source = source or self.stream
        out, gain = self.buffer("normed " + source.name, source.width), name + ".weight"
        gains = self.tensors.values(gain, run or source.width, factors=factors)
        self.ops.append(ops.Norm(out, source, gains, self._epsilon, name=gain))
        return out

    def begin_stage(self, norm: str | None) -> Buffer:
        """Starts half a layer, or the head. Returns its input: the stream, through the norm if there is one."""
        self._stage_starts.append(len(self.ops))
        return self.normalize(norm) if norm else self.stream

    def part(self, source: Buffer, start: int, width: int, runs: int = 1) -> Buffer:
        """Splits each row into `runs` equal parts, and copies `width` values from offset `start` of each."""
        out = self.buffer(f"{source.name} from {start}", width * runs)
        self.ops.append(ops.Copy(out, source, start, runs))
        return out

    def gate(self, source: Buffer, gate: Buffer, activation: Activation) -> Buffer:
        out = self.buffer("gated " + source.name, source.width)
        self.ops.append(ops.Gate(out, source, gate, activation))
        return out

    def add_to_stream(self, name: str, source: Buffer, post_norm: str | None = None) -> None:
        """Projects `source` by the matrix `name`, applies any `post_norm`, and adds that to the residual stream."""
        out = self.buffer("branch", self.size.width) if post_norm else self.stream
        self.ops.append(ops.Project(source, (self.target(name, out, source),), self._residual_scale, not post_norm))
        if post_norm:
            gains = self.tensors.values(gain := post_norm + ".weight", out.width)
            self.ops.append(ops.Norm(self.stream, out, gains, self._epsilon, accumulate=True, name=gain))

    def attention(
        self,
        layer: int,
        *,
        scale: float | None = None,
        window: int = 0,
        norm: str | None = "attn_norm",
        head_norms: bool = False,
        whole_norms: bool = False,
        gated: bool = False,
        rope: ops.Rope | None = None,
        has_rope: bool = True,
        post_norm: str | None = None,
    ) -> None:
        """Adds attention. If `gated`, an output gate follows each head's query. `rope` overrides the model's and YaRN.

        Queries and keys are normalized head by head with `head_norms`, and all heads together with `whole_norms`.
        """
        block, size, head = f"blk.{layer}.", self.size, self.size.head_size
        queries, keys = size.heads * head, size.kv_heads * head
        widths = {"attn_q": queries * (1 + gated), "attn_k": keys, "attn_v": keys}
        query, key, value = self.project_stacked(self.begin_stage(norm and block + norm), block, {QKV: widths})
        if whole_norms:
            query, key = self.normalize(block + "attn_q_norm", query), self.normalize(block + "attn_k_norm", key)
        if gated:
            query, gate = (self.part(query, start, head, size.heads) for start in (0, head))
        scale = head**-0.5 if scale is None else scale
        rope, magnitude = (rope, attention_factor(self.keys)) if rope else (self._rope, rope_magnitude(self.keys))
        if not has_rope:
            rope, magnitude = replace(rope, frequencies=np.zeros_like(rope.frequencies)), 1.0
        if head_norms:  # The norms' gains can scale just the dimensions that RoPE rotates.
            factors = np.where(np.arange(head) < 2 * len(rope.frequencies), np.float32(magnitude), np.float32(1))
            query = self.normalize(block + "attn_q_norm", query, head, factors)
            key = self.normalize(block + "attn_k_norm", key, head, factors)
        else:
            assert 2 * len(rope.frequencies) == head
            scale *= magnitude**2
        out = self.buffer("attended", queries)
        self.ops.append(ops.Attention(out, query, key, value, size.heads, size.kv_heads, head, scale, rope, window))
        out = self.gate(out, gate, "sigmoid") if gated else out
        self.add_to_stream(block + "attn_output", out, post_norm and block + post_norm)

    def _gate_up(self, names: str, source: Buffer, width: int, activation: Activation = "silu") -> Buffer:
        """Adds the gate and up projections. `names` is a format string that takes `gate` or `up`."""
        gate, up = (self.tensors.weight(names.format(part) + ".weight", width, source.width) for part in ("gate", "up"))
        self.ops.append(ops.Gated(inner := self.buffer("inner", width), source, gate, up, activation))
        return inner

    def feed_forward(
        self,
        layer: int,
        *,
        norm: str | None = "ffn_norm",
        activation: Activation = "silu",
        post_norm: str | None = None,
    ) -> None:
        """Adds a layer's feed-forward network, or its experts if the model has any."""
        block, size = f"blk.{layer}.", self.size
        if layer >= size.layers - 1:  # From here on no token affects another.
            self.ops.append(ops.KeepOutputs(self.stream))
        normed = self.begin_stage(norm and block + norm)
        if size.experts and activation == "silu" and not post_norm:
            self._experts(block, normed)
        else:
            inner = self._gate_up(block + "ffn_{}", normed, size.inner, activation)
            self.add_to_stream(block + "ffn_down", inner, post_norm and block + post_norm)

    def _experts(self, block: str, normed: Buffer) -> None:
        """Adds the routed experts and any shared expert, which sees every token and has a gate of its own."""
        size, routers = self.size, {"ffn_gate_inp": self.size.experts}
        router, *shares = self.project(normed, block, routers | ({"ffn_gate_inp_shexp": 1} if size.shared else {}))
        names, shape = [f"{block}{part}.weight" for part in PARTS[GATE_UP]], (size.experts, size.inner, size.width)
        if (fused := f"{block}{GATE_UP}.weight") in self.tensors:
            gate, up = self.tensors.halves(fused, names, *shape)
        else:
            gate, up = (self.tensors.weight(name, *shape) for name in names)
        down = self.tensors.weight(block + "ffn_down_exps.weight", size.experts, size.width, size.inner)
        self.ops.append(ops.Experts(self.stream, normed, router, gate, up, down, size.top_k, self._residual_scale))
        if shares:
            inner = self._gate_up(block + "ffn_{}_shexp", normed, size.shared)
            self.add_to_stream(block + "ffn_down_shexp", self.gate(inner, shares[0], "sigmoid"))

    def finish(
        self,
        logit_scale: float = 1.0,
        *,
        soft_cap: float = 0.0,
        norm: str = "output_norm",
        inputs: tuple[Buffer, ...] = (),
    ) -> Program:
        """Adds the head."""
        normed, logits = self.begin_stage(norm), Buffer("logits", self._table.rows)
        head = self.tensors.weight(HEAD, logits.width, self.size.width) if HEAD in self.tensors else self._table
        self.ops.append(ops.Project(normed, (Target(logits, head),), logit_scale))
        if soft_cap:
            self.ops.append(ops.SoftCap(capped := Buffer("capped logits", logits.width), logits, soft_cap))
            logits = capped
        self.tensors.finish()
        starts = frozenset(self.ops[index] for index in self._stage_starts)
        return Program(tuple(self.ops), (logits,), inputs=inputs, stage_starts=starts)
