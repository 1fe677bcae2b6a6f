"""Backpropagates through one stage, and shows each matrix's inputs and output gradients to an observer.

The engine does the matmuls, and numpy the ops between them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, singledispatchmethod
from typing import Any

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.native import ops
from mxtile.native.cpu.exponential import exponentiate
from mxtile.native.operands import Buffer, Weight
from mxtile.native.ops import Experts, Gated, Op
from mxtile.recipes.calibration.activations import LOWEST_EXPONENT, Activated, activate, sigmoid
from mxtile.recipes.calibration.attention import attention_gradients
from mxtile.recipes.calibration.delta_net import delta_net_gradients
from mxtile.recipes.calibration.recurrence import convolution_gradients
from mxtile.recipes.calibration.stages import Runner, Stage, joined, taken_apart
from mxtile.recipes.calibration.state_space import state_space_gradients
from mxtile.recipes.calibration.streams import stream_gradients
from mxtile.recipes.parallel import raise_if_cancelled
from mxtile.system.errors import MxtileError


class Observer:
    """Sees the backward pass of one batch. It ignores whatever a subclass does not ask for."""

    totals: Any = None
    """The part of what it collects that is small enough to send back from a cluster."""

    def product(self, weights: Sequence[Weight], expert: int, inputs: Floats, gradients: Sequence[Floats]) -> None:
        """These matrices read `inputs`, and their outputs have these gradients."""

    def expert_output(self, weight: Weight, expert: int, inputs: Floats, gradient: Floats) -> None:
        """Like `product`, for an expert's down projection, whose output is summed with the other experts'."""

    def experts(self, op: Experts, inputs: Floats, gradient: Floats) -> None:
        """Observes all the tokens' inputs, and the gradient of the experts' summed output."""

    def lookup(self, table: Weight, gradient: Floats) -> None:
        """Observes the gradient of the embedding's rows."""

    def norm(self, op: ops.Norm, normed: Floats, gradient: Floats) -> None:
        """`normed` are the runs divided by their size, and `gradient` is theirs."""


def probe_logits(logits: Floats, seed: int) -> Floats:
    """Turns logits, in place, into random vectors whose covariance is the curvature of the KL divergence.

    That is diag(p) - p p'. Drawing a label would give it too, but with most of the weight on a few tokens.
    """
    width, random = logits.shape[1], np.random.default_rng(seed)
    signs = random.integers(2, size=2 * width).astype(np.float32) * 2 - 1
    for row, shift in zip(logits, random.integers(width, size=len(logits)), strict=True):
        raise_if_cancelled()
        roots = exponentiate(np.maximum((row - row.max()) * np.float32(0.5), np.float32(LOWEST_EXPONENT / 2)))
        roots /= np.sqrt(roots @ roots)
        np.multiply(roots, signs[shift : shift + width], out=row)
        row -= np.square(roots, out=roots) * row.sum()
    return logits


@dataclass
class Backward:
    """The backward pass of one batch of sequences through one stage."""

    runner: Runner
    transposes: Mapping[tuple[str, int], Weight]
    observer: Observer
    _values: dict[Buffer, Floats] = field(default_factory=dict)
    _gradients: dict[Buffer, Floats] = field(default_factory=dict)
    _activated: dict[Gated, Activated] = field(default_factory=dict)

    def through(self, stage: Stage, inputs: Floats, after: Floats | Callable[[Floats], Floats]) -> Floats:
        """The gradient of the stage's `inputs`. `after` is that of its outputs, or computes it from the logits."""
        self._values = taken_apart(inputs, stage.inputs)
        for op in stage.ops:
            if stage.stream not in op.writes:
                self._forward(op, len(inputs))
        if callable(after):
            (logits,) = stage.ops[-1].writes
            self._gradients[logits] = after(self._values[logits])
        else:
            self._gradients = taken_apart(after, stage.outputs)
        for op in reversed(stage.ops):
            raise_if_cancelled()
            if any(out in self._gradients for out in op.writes):  # None reaches an indexer, which only chooses.
                self._backward(op)
        return joined(self._gradients, stage.inputs)

    def _forward(self, op: Op, count: int) -> None:
        if isinstance(op, Gated):
            self._activated[op] = self._activate(op, 0, self._values[op.source])
            self._values[op.out] = self._activated[op].value
            return
        for out in op.writes:
            assert op.adds_to_output or out not in self._values, "an op's input was overwritten before its gradient"
            if out not in self._values:
                self._values[out] = np.empty((count, out.width), np.float32)
        self.runner.run([op], self._values, count)

    def _activate(self, op: Gated | Experts, expert: int, rows: Floats) -> Activated:
        sides = [self.runner.multiply(weight.expert(expert), rows) for weight in op.first_weights]
        biases = (op.up_bias, op.gate_bias) if isinstance(op, Experts) else ()
        for side, bias in zip(reversed(sides), biases, strict=False):
            side += 0 if bias is None else bias[expert]
        return Activated.of(op.activation, *sides)

    def _add(self, buffer: Buffer, gradient: Floats) -> None:
        self._gradients[buffer] = gradient + self._gradients[buffer] if buffer in self._gradients else gradient

    def _back(self, weights: Sequence[Weight], expert: int, gradients: Sequence[Floats]) -> Floats:
        pairs = zip(weights, gradients, strict=True)
        total, *others = (self.runner.multiply(self.transposes[weight.name, expert], g) for weight, g in pairs)
        for other in others:
            total += other
        return total

    def _product(self, weights: Sequence[Weight], expert: int, rows: Floats, gradients: Sequence[Floats]) -> Floats:
        self.observer.product(weights, expert, rows, gradients)
        return self._back(weights, expert, gradients)

    def _gate_backward(
        self, op: Gated | Experts, expert: int, rows: Floats, gate: Activated, gradient: Floats
    ) -> Floats:
        slopes = [np.multiply(slope, gradient, out=slope) for slope in gate.slopes]
        return self._product(op.first_weights, expert, rows, slopes)

    @singledispatchmethod
    def _backward(self, op: Op) -> None:
        """Accumulates the gradients of the op's inputs, given the gradients of its outputs."""
        raise MxtileError(f"calibration has no gradient for this model's {op.kind} op. Use --calibration none")

    @_backward.register
    def _embed(self, op: ops.Embed) -> None:
        self.observer.lookup(op.table, self._gradients[op.out] * np.float32(op.scale))

    @_backward.register
    def _embed_ngrams(self, op: ops.EmbedNgrams) -> None:
        self.observer.lookup(op.table, self._gradients[op.out].reshape(-1, op.table.columns))

    @_backward.register
    def _between_streams(self, op: ops.MixStreams | ops.Inject | ops.MatchStreams) -> None:
        for buffer, gradient in stream_gradients(op, self._values, self._gradients[op.out]).items():
            self._add(buffer, gradient.reshape(-1, buffer.width))

    @_backward.register
    def _norm(self, op: ops.Norm) -> None:
        runs = self._values[op.source].reshape(-1, op.run)
        scaled = (self._gradients[op.out].reshape(-1, op.gain.size) * op.gain).reshape(runs.shape)
        factors = 1 / np.sqrt(np.vecdot(runs, runs)[:, None] / op.run + np.float32(op.epsilon))
        self.observer.norm(op, normed := runs * factors, scaled)
        scaled -= normed * (np.vecdot(scaled, normed)[:, None] / op.run)
        self._add(op.source, (scaled * factors).reshape(-1, op.source.width))

    @_backward.register
    def _project(self, op: ops.Project) -> None:
        outs = [self._gradients[out] if op.scale == 1 else self._gradients[out] * op.scale for out in op.writes]
        self._add(op.source, self._product(op.weights, 0, self._values[op.source], outs))

    @_backward.register
    def _project_heads(self, op: ops.ProjectHeads) -> None:
        sources, outs = (np.hsplit(rows, op.heads) for rows in (self._values[op.source], self._gradients[op.out]))
        parts = (self._product(op.weights, head, sources[head], [outs[head]]) for head in range(op.heads))
        self._add(op.source, np.hstack(list(parts)))

    @_backward.register
    def _gated(self, op: Gated) -> None:
        rows, gate = self._values[op.source], self._activated.pop(op)
        self._add(op.source, self._gate_backward(op, 0, rows, gate, self._gradients[op.out]))

    @_backward.register
    def _gate_rows(self, op: ops.Gate) -> None:
        factor, slope = activate(op.activation, self._values[op.gate].copy())
        by_gate = self._gradients[op.out] * self._values[op.source] * slope
        self._add(op.gate, by_gate.sum(axis=1, keepdims=True) if op.gate.width == 1 else by_gate)
        self._add(op.source, self._gradients[op.out] * factor)

    @_backward.register
    def _copy(self, op: ops.Copy) -> None:
        part = self._gradients[op.out].reshape(-1, op.out.width // op.runs)
        if op.adds_to_output:
            self._add(op.source, part[:, op.start :][:, : op.source.width // op.runs].reshape(-1, op.source.width))
            return
        whole = np.zeros((len(part), op.source.width // op.runs), np.float32)
        whole[:, op.start : op.start + part.shape[1]] = part
        self._add(op.source, whole.reshape(-1, op.source.width))

    @_backward.register
    def _soft_cap(self, op: ops.SoftCap) -> None:
        slope = 1 - np.square(np.tanh(self._values[op.source] / np.float32(op.limit)))
        self._add(op.source, self._gradients[op.out] * slope)

    @_backward.register
    def _scale(self, op: ops.Scale) -> None:
        self._gradients[op.buffer] = self._gradients[op.buffer] * np.float32(op.factor)

    @_backward.register
    def _route(self, op: ops.Route) -> None:
        self._add(op.source, self._gradients[op.out] * sigmoid(-self._values[op.source]))

    @_backward.register
    def _convolution(self, op: ops.Convolution) -> None:
        self._per_sequence(partial(convolution_gradients, op), [op.source], op.out)

    @_backward.register
    def _state_space(self, op: ops.StateSpace) -> None:
        self._per_sequence(partial(state_space_gradients, op), op.reads, op.out)

    @_backward.register
    def _attention(self, op: ops.Attention) -> None:
        inputs, choice = (op.query, op.key, op.value), filter(None, [op.blocks])
        self._per_sequence(partial(attention_gradients, op), inputs, op.out, *choice)

    @_backward.register
    def _delta_net(self, op: ops.DeltaNet) -> None:
        self._per_sequence(partial(delta_net_gradients, op), op.reads, op.out)

    def _per_sequence(
        self, back: Callable[..., Sequence[Floats]], inputs: Sequence[Buffer], out: Buffer, *more: Buffer
    ) -> None:
        """`back` gives the gradients of one sequence's `inputs`, from their values, `out`'s gradient and `more`."""
        arrays = *(self._values[buffer] for buffer in inputs), self._gradients[out], *(self._values[b] for b in more)
        sequences = zip(*(array.reshape(-1, self.runner.length, array.shape[1]) for array in arrays), strict=True)
        for buffer, parts in zip(inputs, zip(*(back(*one) for one in sequences), strict=True), strict=True):
            self._add(buffer, np.concatenate(parts))

    @_backward.register
    def _experts(self, op: Experts) -> None:
        source, logits, out = self._values[op.source], self._values[op.router], self._gradients[op.out] * op.scale
        chosen = np.argsort(-logits, axis=1, kind="stable")[:, : op.top_k]
        shares = np.take_along_axis(logits, chosen, axis=1)
        shares = exponentiate(shares - shares[:, :1])
        shares /= shares.sum(axis=1, keepdims=True)
        self.observer.experts(op, source, out)
        by_source, by_share = np.zeros_like(source), np.empty_like(shares)
        for expert in np.unique(chosen).tolist():
            tokens, ranks = np.nonzero(chosen == expert)
            rows, share = source[tokens], shares[tokens, ranks, None]
            gate, gradient = self._activate(op, expert, rows), out[tokens]
            by_inner = self._back([op.down], expert, [gradient])
            by_share[tokens, ranks] = np.vecdot(by_inner, gate.value)
            if op.down_bias is not None:
                by_share[tokens, ranks] += gradient @ op.down_bias[expert]
            self.observer.expert_output(op.down, expert, gate.value, np.multiply(gradient, share, out=gradient))
            by_source[tokens] += self._gate_backward(op, expert, rows, gate, np.multiply(by_inner, share, out=by_inner))
        by_logit = np.zeros_like(logits)
        np.put_along_axis(by_logit, chosen, shares * (by_share - np.vecdot(by_share, shares)[:, None]), axis=1)
        self._add(op.router, by_logit)
        self._add(op.source, by_source)
