"""GGUFs as other people have them: written by the gguf package, with none of mxtile's keys."""

import gguf
import numpy as np

from mxtile.formats.gguf.reader import open_gguf

Type = gguf.GGMLQuantizationType


def write_foreign(path, tensors, metadata=None, **options):
    """`tensors` maps names to (type, bytes with one row for each row of weights). Returns the files written."""
    metadata = dict(metadata or {})
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "llama"), **options)
    for key, value in metadata.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif isinstance(value, str | bool | float):
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        elif isinstance(value, np.ndarray) and value.dtype == np.uint64:
            writer.add_key_value(key, value.tolist(), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
        else:
            writer.add_array(key, value.tolist() if isinstance(value, np.ndarray) else list(value))
    for name, (kind, data) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)


def requantize(source, path, kind, **options):
    """A model's matrices rounded to a type by the gguf package, or for F32 merely decoded. Returns the first file."""
    model, tensors = open_gguf(source), {}
    for name, tensor in model.tensors.items():
        own = kind if len(tensor.shape) > 1 and tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0 else Type.F32
        tensors[name] = (own, gguf.quantize(model.values(name), own))
    theirs = {key: value for key, value in model.metadata.items() if not key.startswith(("mxtile.", "tokenizer.hugg"))}
    return write_foreign(path, tensors, theirs, **options)[0]


def random_blocks(kind, rows, seed=0):
    """Rows of 256 finite weights, for the types that the package cannot encode."""
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(seed).integers(0, 256, (4 * rows * 256 // columns, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    return blocks[largest < 1e5][: rows * 256 // columns].reshape(rows, -1)


def moderate_blocks(kind, count, seed=0):
    """Random blocks whose largest weight lies between 1/8 and 30."""
    rng, found = np.random.default_rng(seed), []
    while sum(map(len, found)) < min(count, 1024):
        blocks = rng.integers(256, size=(512, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(blocks.reshape(1, -1), kind)).reshape(len(blocks), -1).max(axis=1)
        found.append(blocks[(largest > 1 / 8) & (largest < 30)])
    blocks = np.concatenate(found)
    return blocks[:count] if count <= len(blocks) else rng.choice(blocks, count)
