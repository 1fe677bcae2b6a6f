"""GGUFs as llama.cpp's converter writes them with --fuse-qkv and --fuse-gate-up-exps."""

import gguf
import numpy as np

from mxtile.formats.gguf.reader import open_gguf
from tests.foreign_files import Type, write_foreign

STACKS = {"attn_qkv": ("attn_q", "attn_k", "attn_v"), "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}


def fuse(source, path, kind=Type.F32, stacks=tuple(STACKS), suffixes=("weight", "bias")):
    """The model in the GGUF `source`, with its matrices in the type `kind`."""
    model = open_gguf(source)
    values = {name: model.values(name) for name in model.tensors}
    for block in sorted({name.rsplit(".", 2)[0] for name in values}):
        for stack, suffix in ((stack, suffix) for stack in stacks for suffix in suffixes):
            names = [f"{block}.{part}.{suffix}" for part in STACKS[stack]]
            if names[0] in values:
                axis = -2 if suffix == "weight" else 0
                values[f"{block}.{stack}.{suffix}"] = np.concatenate([values.pop(name) for name in names], axis)
    kinds = {name: Type.F32 if v.ndim < 2 or "_inp" in name or "conv" in name else kind for name, v in values.items()}
    keys = {key: value for key, value in model.metadata.items() if not key.startswith(("mxtile.", "tokenizer.hugg"))}
    return write_foreign(path, {n: (kinds[n], gguf.quantize(values[n], kinds[n])) for n in values}, keys)[0]
