"""The float64 reference, with each token's activations rounded as a target rounds them."""

import numpy as np

from mxtile.native.gpu.arithmetic import Arithmetic
from mxtile.native.gpu.retiling import device_format
from tests.native.reference import reference_logits
from tests.native.roundings import narrowed, to_bf16, to_int8


def matched_logits(target, program, tokens, batches):
    arithmetic, sizes = Arithmetic(target, program.activation_dtype), np.repeat(batches, batches)

    def rounded_row(row, weight, expert, size):
        format = device_format(weight).name
        match arithmetic.of_one(format) if size == 1 else arithmetic.of_batch(format, size > 16):
            case "bf16":
                return to_bf16(row)
            case "int8":
                return to_int8(row)
            case kind:
                return narrowed(row, weight, expert, kind)

    def rounded(x, weight, expert, at):
        return np.concatenate([rounded_row(row[None], weight, expert, sizes[i]) for row, i in zip(x, at, strict=True)])

    return reference_logits(program, np.asarray(tokens), rounded, np.float16)
