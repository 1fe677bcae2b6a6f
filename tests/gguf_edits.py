"""Reads and changes GGUFs for tests."""

import gguf
import numpy as np

from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.gguf.writer import fill_gguf, gguf_size
from mxtile.formats.model import Tensor
from mxtile.formats.quant.layouts import HEADER
from mxtile.system.output_file import atomic_output


def block_tensor(name, format, codes, scales, weight_scale=1.0, input_scale=1.0, layout=0):
    """From codes [..., rows, columns]; `layout` indexes the format's."""
    layout = format.layouts[layout]
    body = layout.pack(codes.reshape(-1, codes.shape[-1]), scales.reshape(-1, scales.shape[-1]))
    data = HEADER.pack(weight_scale, input_scale)[: layout.header_bytes] + body.tobytes()
    return Tensor(name, codes.shape, format, layout, np.frombuffer(data, np.uint8).view)


def random_blocks(format, shape, low=115, high=125):
    """Codes and scales, the latter from a range of bytes."""
    rng = np.random.default_rng(0)
    codes = rng.choice(np.flatnonzero(np.isfinite(format.element.values)), shape).astype(np.uint8)
    return codes, rng.integers(low, high, (*shape[:-1], shape[-1] // format.block), np.uint8)


def write_gguf(path, metadata, tensors, data, force=False):
    with atomic_output(path, gguf_size(metadata, tensors), force=force) as file:
        fill_gguf(file, metadata, tensors, data)


def write_tensors(path, *tensors, metadata=None):
    write_gguf(path, metadata or {}, tensors, (tensor.read() for tensor in tensors), force=True)
    return path


def overwrite(path, name, offset, data):
    """Changes bytes of a tensor in place, as damage would."""
    stored, whole = open_gguf(path).tensors[name].read().tobytes(), bytearray(path.read_bytes())
    start = whole.rindex(stored) + offset
    whole[start : start + len(data)] = data
    path.unlink()
    path.write_bytes(whole)


def without_checksums(path):
    """As a file from before there were any."""
    whole = path.read_bytes()
    path.unlink()
    path.write_bytes(whole.replace(b"mxtile.checksum.", b"others.whatever."))
    return path


def weights(model):
    return {name: model.values(name) for name, tensor in model.tensors.items() if tensor.weights}


def stock_weights(path):
    """As the gguf package decodes them, times their siblings."""
    found = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    for name in [name for name in found if name.endswith("scale")]:
        scales, owner = found.pop(name), name.rpartition(".")[0] + ".weight"
        if name.endswith(".scale"):
            found[owner] = found[owner] * scales.reshape(-1, *[1] * (found[owner].ndim - 1))
    return found


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    for name in wanted:
        assert np.array_equal(found[name], wanted[name]), name
