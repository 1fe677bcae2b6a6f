"""Importance matrices, written with the gguf package or in llama.cpp's older form."""

import struct

import gguf
import numpy as np


def importance_for(model, seed=0):
    """Sums [experts, columns] for the matrices of every layer."""
    rng, found = np.random.default_rng(seed), {}
    for name, tensor in model.tensors.items():
        if name.startswith("blk.") and len(tensor.shape) > 1:
            experts = tensor.shape[0] if len(tensor.shape) > 2 else 1
            found[name] = rng.lognormal(0, 2, (experts, tensor.shape[-1])).astype(np.float32)
    return found


def write_importance(path, sums, counts=None):
    writer = gguf.GGUFWriter(path, "")
    writer.add_type("imatrix")
    for name, values in sums.items():
        writer.add_tensor(name + ".in_sum2", values)
        writer.add_tensor(name + ".counts", np.float32((counts or {}).get(name, [7] * len(values)))[:, None])
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return path


def write_older_importance(path, sums):
    entries = (
        struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 7, values.size) + values.tobytes()
        for name, values in sums.items()
    )
    path.write_bytes(struct.pack("<i", len(sums)) + b"".join(entries) + struct.pack("<ii4s", 7, 4, b"text"))
    return path
