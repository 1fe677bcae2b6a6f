"""Takes a gradient back through one stage, and shows each matrix's inputs and output gradients to an observer.

The engine does the products, and numpy what lies between them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.native.program import Attention, Buffer, Embed, Experts, Gated, Norm, Op, Project, Weight
from mxtile.recipes.calibration.attention import attention_gradients
from mxtile.recipes.calibration.stages import Runner, Stage, written_by

LOWEST_EXPONENT = -30.0
"""Keeps exp() and what is multiplied by it away from subnormal numbers, which are slow."""


class Observer(Protocol):
    def product(self, weights: Sequence[Weight], expert: int, inputs: Floats, gradients: Sequence[Floats]) -> None:
        """These matrices read `inputs`, and their outputs have these gradients."""

    def expert_output(self, weight: Weight, expert: int, inputs: Floats, gradient: Floats) -> None:
        """As `product`, for an expert whose outputs go where the other experts' do."""

    def experts_output(self, weight: Weight, gradient: Floats) -> None:
        """The gradient of the sum of those."""

    def lookup(self, table: Weight, gradient: Floats) -> None: ...


def probe_logits(logits: Floats, random: np.random.Generator) -> Floats:
    """Turns logits, in place, into random vectors whose covariance is the curvature of the KL divergence.

    That is diag(p) - p p'. Drawing a label would give it too, but with most of the weight on a few tokens.
    """
    width = logits.shape[1]
    signs = random.integers(2, size=2 * width).astype(np.float32) * 2 - 1
    for row, shift in zip(logits, random.integers(width, size=len(logits)), strict=True):
        roots = np.exp(np.maximum((row - row.max()) * np.float32(0.5), np.float32(LOWEST_EXPONENT / 2)))
        roots /= np.sqrt(roots @ roots)
        np.multiply(roots, signs[shift : shift + width], out=row)
        row -= np.square(roots, out=roots) * row.sum()
    return logits


@dataclass(frozen=True)
class _Gate:
    """silu(gate) x up, and its slopes."""

    value: Floats
    by_gate: Floats
    by_up: Floats

    @classmethod
    def of(cls, gate: Floats, up: Floats) -> "_Gate":
        """Overwrites both."""
        sigmoid = np.negative(np.clip(gate, LOWEST_EXPONENT, -LOWEST_EXPONENT))
        np.reciprocal(np.add(np.exp(sigmoid, out=sigmoid), 1, out=sigmoid), out=sigmoid)
        silu = np.multiply(gate, sigmoid, out=gate)
        sigmoid += silu * (1 - sigmoid)
        sigmoid *= up
        return cls(np.multiply(up, silu, out=up), sigmoid, silu)


@dataclass
class Backward:
    """For one batch of texts in one stage."""

    runner: Runner
    transposes: Mapping[tuple[str, int], Weight]
    observer: Observer
    _values: dict[Buffer, Floats] = field(default_factory=dict)
    _gradients: dict[Buffer, Floats] = field(default_factory=dict)
    _gates: dict[Gated, _Gate] = field(default_factory=dict)

    def through(self, stage: Stage, stream: Floats, after: Floats | Callable[[Floats], Floats]) -> Floats:
        """The gradient of `stream`, the stage's input. `after` is that of its output, or makes it from the logits."""
        *inner, last = stage.ops
        self._values[stage.stream] = stream
        for op in inner:
            self._forward(op, len(stream))
        if callable(after):
            assert isinstance(last, Project)
            self._forward(last, len(stream))
            self._gradients[last.targets[0].out] = after(self._values[last.targets[0].out])
        else:
            self._gradients[stage.stream] = after
        for op in reversed(stage.ops):
            self._backward(op)
        return self._gradients[stage.stream]

    def _forward(self, op: Op, count: int) -> None:
        if isinstance(op, Gated):
            self._gates[op] = self._gate(op, 0, self._values[op.source])
            self._values[op.out] = self._gates[op].value
            return
        assert isinstance(op, Norm | Project | Attention)
        for out in written_by(op):
            assert out not in self._values, "an op's input was overwritten before its gradient was taken"
            self._values[out] = np.empty((count, out.width), np.float32)
        self.runner.run([op], self._values, count)

    def _gate(self, op: Gated | Experts, expert: int, rows: Floats) -> _Gate:
        return _Gate.of(*(self.runner.multiply(weight.expert(expert), rows) for weight in (op.gate, op.up)))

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

    def _ungate(self, op: Gated | Experts, expert: int, rows: Floats, gate: _Gate, gradient: Floats) -> Floats:
        slopes = [np.multiply(slope, gradient, out=slope) for slope in (gate.by_gate, gate.by_up)]
        return self._product((op.gate, op.up), expert, rows, slopes)

    def _backward(self, op: Op) -> None:
        values, gradients = self._values, self._gradients
        match op:
            case Embed():
                self.observer.lookup(op.table, gradients[op.out] * np.float32(op.scale))
            case Norm():
                runs = values[op.source].reshape(-1, op.gain.size)
                scaled = gradients[op.out].reshape(runs.shape) * op.gain
                squares = np.vecdot(runs, runs)[:, None] + np.float32(op.epsilon * op.gain.size)
                scaled -= runs * (np.vecdot(scaled, runs)[:, None] / squares)
                self._add(op.source, (scaled * np.sqrt(op.gain.size / squares)).reshape(-1, op.source.width))
            case Project():
                outs = [gradients[t.out] if op.scale == 1 else gradients[t.out] * op.scale for t in op.targets]
                self._add(op.source, self._product([t.weight for t in op.targets], 0, values[op.source], outs))
            case Gated():
                self._add(op.source, self._ungate(op, 0, values[op.source], self._gates.pop(op), gradients[op.out]))
            case Attention():
                arrays = values[op.query], values[op.key], values[op.value], gradients[op.out]
                texts = zip(*(array.reshape(-1, self.runner.length, array.shape[1]) for array in arrays), strict=True)
                found = zip(*(attention_gradients(op, *text) for text in texts), strict=True)
                for buffer, parts in zip((op.query, op.key, op.value), found, strict=True):
                    self._add(buffer, np.concatenate(parts))
            case Experts():
                self._experts(op)

    def _experts(self, op: Experts) -> None:
        source, logits, out = self._values[op.source], self._values[op.router], self._gradients[op.out] * op.scale
        chosen = np.argsort(-logits, axis=1, kind="stable")[:, : op.top_k]
        shares = np.take_along_axis(logits, chosen, axis=1)
        shares = np.exp(shares - shares[:, :1])
        shares /= shares.sum(axis=1, keepdims=True)
        self.observer.experts_output(op.down, out)
        by_source, by_share = np.zeros_like(source), np.empty_like(shares)
        for expert in np.unique(chosen).tolist():
            tokens, ranks = np.nonzero(chosen == expert)
            rows, share = source[tokens], shares[tokens, ranks, None]
            gate, gradient = self._gate(op, expert, rows), out[tokens]
            by_inner = self._back([op.down], expert, [gradient])
            by_share[tokens, ranks] = np.vecdot(by_inner, gate.value)
            self.observer.expert_output(op.down, expert, gate.value, np.multiply(gradient, share, out=gradient))
            by_source[tokens] += self._ungate(op, expert, rows, gate, np.multiply(by_inner, share, out=by_inner))
        by_logit = np.zeros_like(logits)
        np.put_along_axis(by_logit, chosen, shares * (by_share - np.vecdot(by_share, shares)[:, None]), axis=1)
        self._add(op.router, by_logit)
        self._add(op.source, by_source)
