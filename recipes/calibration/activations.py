"""Activation functions and their derivatives."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.native.cpu.exponential import exponentiate
from mxtile.native.ops import Activation

LOWEST_EXPONENT = -30.0
"""Keeps exp() and what is multiplied by it away from subnormal numbers, which are slow."""
GELU_LINEAR = np.float32(2 * math.sqrt(2 / math.pi))
GELU_CUBIC = np.float32(0.044715) * GELU_LINEAR
"""GELU is x times the sigmoid of this polynomial."""
CLAMP, STEEPNESS = np.float32(7), np.float32(1.702)


def sigmoid(x: Floats) -> Floats:
    found: Floats = np.negative(np.clip(x, LOWEST_EXPONENT, -LOWEST_EXPONENT))
    return np.reciprocal(np.add(exponentiate(found), 1, out=found), out=found)


def activate(activation: Activation, x: Floats) -> tuple[Floats, Floats]:
    """Returns the activation's values and derivatives. May overwrite `x`."""
    if activation == "linear":
        return x, np.ones_like(x)
    if activation == "relu2":
        positive = np.maximum(x, 0, out=x)
        return np.square(positive), positive * np.float32(2)
    if activation == "gelu":
        cubic = np.square(x) * GELU_CUBIC
        share = sigmoid(x * (GELU_LINEAR + cubic))
        value = np.multiply(x, share, out=x)
        return value, share + value * (1 - share) * (GELU_LINEAR + np.float32(3) * cubic)
    share = sigmoid(x)
    if activation == "sigmoid":
        return share, share * (1 - share)
    value = np.multiply(x, share, out=x)
    share += value * (1 - share)
    return value, share


@dataclass(frozen=True)
class Activated:
    """What a feed-forward network passes to its down projection."""

    value: Floats
    slopes: tuple[Floats, ...]
    """The derivatives with respect to the gate, if there is one, and to up."""

    @classmethod
    def of(cls, activation: Activation, *sides: Floats) -> Self:
        """Overwrites `sides`, which are the gate, if there is one, and up."""
        if len(sides) == 1:
            value, slope = activate(activation, *sides)
            return cls(value, (slope,))
        gate, up = sides
        if activation == "clamped":
            value, slope = activate("silu", np.minimum(gate, CLAMP) * STEEPNESS)
            value, factor = value / STEEPNESS, np.clip(up, -CLAMP, CLAMP) + np.float32(1)
            return cls(value * factor, (slope * factor * (gate < CLAMP), value * (np.abs(up) < CLAMP)))
        value, slope = activate(activation, gate)
        slope *= up
        return cls(np.multiply(up, value, out=up), (slope, value))
