"""Activation functions and their derivatives."""

import math

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.native.ops import Activation

LOWEST_EXPONENT = -30.0
"""Keeps exp() and what is multiplied by it away from subnormal numbers, which are slow."""
GELU_LINEAR = np.float32(2 * math.sqrt(2 / math.pi))
GELU_CUBIC = np.float32(0.044715) * GELU_LINEAR
"""GELU is x times the sigmoid of this polynomial."""


def sigmoid(x: Floats) -> Floats:
    found: Floats = np.negative(np.clip(x, LOWEST_EXPONENT, -LOWEST_EXPONENT))
    return np.reciprocal(np.add(np.exp(found, out=found), 1, out=found), out=found)


def activate(activation: Activation, x: Floats) -> tuple[Floats, Floats]:
    """Returns the activation's values and derivatives. May overwrite `x`."""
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
