"""llama.cpp's importance matrices: the mean square of each input of each matrix."""

import struct
from pathlib import Path

import numpy as np

from mxtile.formats import limits
from mxtile.formats.arrays import Floats
from mxtile.formats.gguf.reader import is_gguf, open_gguf
from mxtile.formats.model import ModelFile
from mxtile.formats.quant.layouts import as_matrices
from mxtile.system.errors import MxtileError

SUMS, COUNTS = ".in_sum2", ".counts"
SAME_INPUTS = {
    "output": ("token_embd",),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}
"""The tensors that share the inputs of an entry the model lacks: a tied embedding, or parts that llama.cpp fuses."""
_NUMBER = struct.Struct("<i")


def _not_imatrix(path: Path) -> MxtileError:
    return MxtileError(f"{path} is not an importance matrix, or is damaged. Make one with llama-imatrix")


def _from_gguf(path: Path) -> dict[str, Floats]:
    """Reads the GGUF format. Each expert's sums are normalized later, so its count matters only if it is 0."""
    file, found = open_gguf(path), {}
    if str(file.metadata.get("general.type")) != "imatrix":
        raise _not_imatrix(path)
    for name in (name.removesuffix(SUMS) for name in file.tensors if name.endswith(SUMS)):
        if name + COUNTS not in file.tensors:
            raise _not_imatrix(path)
        sums, counts = file.values(name + SUMS), file.values(name + COUNTS).ravel()
        if not counts.size or sums.size % counts.size:
            raise _not_imatrix(path)
        found[name] = np.where(counts[:, None] > 0, sums.reshape(counts.size, -1), 0).ravel()
    return found


def _from_older_file(path: Path) -> dict[str, Floats]:
    """Reads the legacy format: an entry count, then for each a sized name, a call count and a sized F32 array."""
    size, found = path.stat().st_size, {}
    with path.open("rb") as file:

        def take(count: int, most: int = size) -> bytes:
            if not 0 < count <= min(most, size - file.tell()):
                raise _not_imatrix(path)
            return file.read(count)

        def number() -> int:
            return int(_NUMBER.unpack(take(_NUMBER.size))[0])

        if (entries := number()) > limits.TENSORS.most:
            raise _not_imatrix(path)
        for _ in range(entries):
            name = take(number(), limits.NAME_LENGTH.most).decode(errors="replace")
            number()
            found[name] = np.frombuffer(take(4 * number()), "<f4")
    return found


def _readers(name: str, model: ModelFile) -> list[str]:
    block, dot, kind = name.removesuffix(".weight").rpartition(".")
    if name in model.tensors or kind not in SAME_INPUTS:
        return [name]
    return [f"{block}{dot}{other}.weight" for other in SAME_INPUTS[kind]]


def read_importance(path: Path, model: ModelFile) -> dict[str, Floats]:
    """Each covered matrix's importance as [experts, columns], scaled to a row mean of 1. A zero row becomes ones."""
    try:
        entries = _from_gguf(path) if is_gguf(path) else _from_older_file(path)
    except OSError as error:
        raise MxtileError(f"cannot read {path}: {error.strerror}") from error
    if not entries:
        raise _not_imatrix(path)

    def foreign(problem: str) -> MxtileError:
        return MxtileError(f"{path} is the importance matrix of another model: {problem}. Make one for this model")

    found = {}
    for name, sums in ((name, sums) for stored_as, sums in entries.items() for name in _readers(stored_as, model)):
        if name not in model.tensors:
            raise foreign(f"it has an entry for {name}, which {model.path} lacks")
        experts, _, columns = as_matrices(model.tensors[name].shape)
        if sums.size != experts * columns:
            raise foreign(f"it has {sums.size} numbers for {name}, which has {experts * columns} inputs")
        if not (np.isfinite(sums) & (sums >= 0)).all():
            raise MxtileError(f"{path} has a number for {name} that is negative or not finite. Make it again")
        means = sums.reshape(experts, columns).mean(axis=1, keepdims=True, dtype=np.float64)
        scaled = np.divide(sums.reshape(experts, columns), means, out=np.ones((experts, columns)), where=means > 0)
        found[name] = scaled.astype(np.float32)
    main = (names.keys() - model.draft_tensors for names in (model.tensors, found))
    layers = [{name.split(".")[1] for name in names if name.startswith("blk.")} for names in main]
    if layers[0] != layers[1]:
        raise foreign(f"it covers {len(layers[1])} layers, and {model.path} has {len(layers[0])}")
    return found
