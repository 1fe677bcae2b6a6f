"""Builds a decoder's list of ops from norms and projections around a residual stream."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import accumulate

import numpy as np

from mxtile.formats import limits
from mxtile.formats.arrays import Floats
from mxtile.formats.model import ModelFile
from mxtile.native import ops
from mxtile.native.operands import Buffer
from mxtile.native.ops import Activation, Op, Target
from mxtile.native.ops.tokenwise import MAX_CARRIED
from mxtile.native.program import Program, needed
from mxtile.runtime.architectures.base import hyperparameters
from mxtile.runtime.architectures.conversion import EMBEDDING, HEAD
from mxtile.runtime.architectures.dimensions import DENSE_INNER, KV_HEADS, VALUE_SIZE, read_dimensions
from mxtile.runtime.architectures.rope import FACTORS, rope_frequencies, rope_magnitude, rotated_size
from mxtile.runtime.architectures.tensors import Tensors


class Decoder:
    """Starts with the embedding; add each layer's branches, then call `finish`.

    Tensors are named without their `.weight`.
    """

    def __init__(
        self,
        model: ModelFile,
        *,
        embedding_scale: float = 1.0,
        residual_scale: float = 1.0,
        epsilon: float | None = None,
        interleaved: bool = True,
        partial_rope: bool = False,
        whole_ramp: bool = True,
        varying: Collection[str] = (),
        draft: bool = False,
    ) -> None:
        """`varying` has the keys that may differ by layer, and `VALUE_SIZE` if that may differ from the keys' size.

        With `draft` it builds the model's draft head, whose tensors are otherwise ignored.
        """
        self.keys = keys = hyperparameters(model)
        self.size = size = read_dimensions(keys)
        for key in (KV_HEADS, DENSE_INNER):
            if key not in varying:
                keys.count(key, 1, least=0)
        if VALUE_SIZE not in varying and keys.count(VALUE_SIZE, size.head_size) != size.head_size:
            raise keys.unsupported(VALUE_SIZE, "values as long as the keys")
        drafting = model.draft_tensors
        self.tensors = Tensors(model, (name for name in model.tensors if (name in drafting) == draft))
        self.residual_scale = residual_scale
        self.epsilon = epsilon or keys.number("attention.layer_norm_rms_epsilon")
        rotated = rotated_size(self.keys, size.head_size, partial_rope)
        factors = self.tensors.optional_values(FACTORS, rotated // 2)
        self.rope = ops.Rope(rope_frequencies(keys, rotated, factors, whole_ramp), interleaved, rope_magnitude(keys))

        self._buffers: dict[tuple[str, int], Buffer] = {}
        self.stream = self.buffer("stream", size.width)
        vocabulary = limits.VOCABULARY.check(self.tensors.shape(EMBEDDING)[0], model.path)
        self._table = self.tensors.weight(EMBEDDING, vocabulary, size.width)
        self.ops: list[Op] = [ops.Embed(self.stream, self._table, embedding_scale)]
        self._stage_starts: list[int] = []
        self._layer_starts: list[int] = []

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
                found += self.parts(target.out, *stacks[name].values())
            else:
                found.append(target.out)
        return found

    def normalize(
        self,
        name: str,
        source: Buffer | None = None,
        run: int | None = None,
        factors: float | Floats = 1.0,
        *,
        out: Buffer | None = None,
        accumulate: bool = False,
        epsilon: float | None = None,
        groups: int = 1,
    ) -> Buffer:
        """Adds an RMS norm of `source` (default: the residual stream). `factors` scale the gain.

        Each `run` of values is normalized apart under the same gain, and each of `groups` under its own part of it.
        """
        source = source or self.stream
        out, gain = out or self.buffer("normed " + source.name, source.width), name + ".weight"
        gains = self.tensors.values(gain, run or source.width, factors=factors)
        self.ops.append(ops.Norm(out, source, gains, epsilon or self.epsilon, accumulate, gain, groups))
        return out

    def begin_stage(self, norm: str | None) -> Buffer:
        """Starts a branch. Returns its input: the stream, through the norm if there is one."""
        self._stage_starts.append(len(self.ops))
        return self.normalize(norm) if norm else self.stream

    def begin_layer(self, norm: str | None) -> Buffer:
        """Starts a layer's first branch, or the head."""
        self._layer_starts.append(len(self.ops))
        return self.begin_stage(norm)

    def parts(self, source: Buffer, *widths: int, runs: int = 1) -> list[Buffer]:
        """Copies the consecutive parts of each of a row's `runs`."""
        return [
            self.part(source, end - width, width, runs) for end, width in zip(accumulate(widths), widths, strict=True)
        ]

    def part(self, source: Buffer, start: int, width: int, runs: int = 1) -> Buffer:
        """Splits each row into `runs` equal parts, and copies `width` values from offset `start` of each."""
        out = self.buffer(f"{source.name} from {start}", width * runs)
        self.ops.append(ops.Copy(out, source, start, runs))
        return out

    def gate(self, source: Buffer, gate: Buffer, activation: Activation, name: str | None = None) -> Buffer:
        out = self.buffer(name or "gated " + source.name, source.width)
        self.ops.append(ops.Gate(out, source, gate, activation))
        return out

    def next_result(self) -> tuple[Buffer, bool]:
        """Where the next part of a branch's result goes, and whether it is added to what is there."""
        return self.stream, True

    def add_to_stream(self, name: str, source: Buffer, post_norm: str | None = None) -> None:
        """Projects `source` by the matrix `name`, applies any `post_norm`, and adds that to the residual stream."""
        out, accumulate = (self.buffer("branch", self.size.width), False) if post_norm else self.next_result()
        self.ops.append(ops.Project(source, (self.target(name, out, source),), self.residual_scale, accumulate))
        if post_norm:
            self.normalize(post_norm, out, out=self.stream, accumulate=True)

    def finish(
        self,
        logit_scale: float = 1.0,
        *,
        soft_cap: float = 0.0,
        norm: str = "output_norm",
        inputs: tuple[Buffer, ...] = (),
    ) -> Program:
        """Adds the head."""
        normed, logits = self.begin_layer(norm), Buffer("logits", self._table.rows)
        head = self.tensors.weight(HEAD, logits.width, self.size.width) if HEAD in self.tensors else self._table
        self.ops.append(ops.Project(normed, (Target(logits, head),), logit_scale))
        if soft_cap:
            self.ops.append(ops.SoftCap(capped := Buffer("capped logits", logits.width), logits, soft_cap))
            logits = capped
        self.tensors.finish()
        stages, layers = (
            frozenset(self.ops[at] for at in starts) for starts in (self._stage_starts, self._layer_starts)
        )
        self._keep_outputs()
        return Program(tuple(self.ops), (logits,), inputs=inputs, stage_starts=stages, layer_starts=layers)

    def _keep_outputs(self) -> None:
        """Drops the unwanted tokens before the last stages, which change no state and so affect no other token."""
        at, keep = self._stage_starts[-1], ops.KeepOutputs(self.stream)
        for start in reversed(self._stage_starts):
            later = tuple(self.ops[start:])
            carried = tuple(buffer for buffer in needed(later, ()) if buffer is not self.stream)
            if any(op.state for op in later) or len(carried) > MAX_CARRIED:
                break
            at, keep = start, ops.KeepOutputs(self.stream, carried)
        self.ops.insert(at, keep)
