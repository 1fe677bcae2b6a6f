"""A GGUF with stacked matrices is the same model as one with separate ones."""

import numpy as np
import pytest

from mxtile.formats.gguf.imatrix import read_importance
from mxtile.formats.gguf.reader import open_gguf
from mxtile.recipes.quantize import quantize
from mxtile.recipes.repack.repacking import repack
from mxtile.runtime.architectures import build_program
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.foreign_files import Type, write_foreign
from tests.fused_files import fuse
from tests.gguf_edits import assert_same, overwrite, weights
from tests.native.reference import reference_logits
from tests.runtime.variants import TOKENS, write_variant


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    def make(name):
        if not (path := tmp_path_factory.getbasetemp() / f"unfused-{name}.gguf").exists():
            quantize(str(write_variant(path.with_suffix(""), name)), path, recipe="bf16")
        return path

    return make


def logits(path):
    return reference_logits(build_program(open_gguf(path)), TOKENS[:6])


@pytest.mark.parametrize(
    ("name", "suffixes"),
    [
        *((name, ("weight", "bias")) for name in ("llama-untied-biased", "qwen2", "gemma3", "granitemoe", "qwen35moe")),
        ("qwen2", ("weight",)),
    ],
)
def test_the_logits_and_the_source_of_quantize_are_the_same(plain, tmp_path, name, suffixes):
    fused = fuse(plain(name), tmp_path / "fused.gguf", suffixes=suffixes)
    assert not any(".attn_k.weight" in tensor for tensor in open_gguf(fused).tensors)
    np.testing.assert_allclose(logits(fused), logits(plain(name)), atol=2e-3)
    assert_same(weights(open_source(str(fused))), weights(open_gguf(plain(name))))


@pytest.mark.parametrize("kind", [Type.Q4_0, Type.Q8_0, Type.MXFP4])
def test_quantized_files_run_and_repack(plain, tmp_path, mxtile, kind):
    fused = fuse(plain("qwen35moe"), tmp_path / "fused.gguf", kind)
    apart = fuse(plain("qwen35moe"), tmp_path / "apart.gguf", kind, stacks=())
    files = [apart, fused]
    if kind is Type.MXFP4:
        files += [repack(fused, tmp_path / f"{layout}.gguf", layout).output for layout in ("tile", "cpu")]
    options = ("-p", "Hello", "--raw", "-n", 6, "--temp", 0, "--backend", "scalar")
    replies = [mxtile("run", path, *options) for path in files]
    assert [reply.status for reply in replies] == [0] * len(files), replies
    assert len({reply.out for reply in replies}) == 1


def test_the_checksums_of_a_fused_source_are_compared(plain, tmp_path):
    path = repack(fuse(plain("qwen2"), tmp_path / "fused.gguf"), tmp_path / "summed.gguf", "tile").output
    assert "blk.0.attn_v.weight" in open_source(str(path)).tensors
    overwrite(path, "blk.0.attn_qkv.weight", 5, b"\1\2\3")
    with pytest.raises(MxtileError, match=r"attn_qkv\.weight does not match its checksum"):
        open_source(str(path))


def test_the_importance_of_a_fused_matrix_goes_to_each_part(plain, tmp_path):
    sums = np.arange(1, 129, dtype=np.float32)[None]
    entries = {".in_sum2": (Type.F32, sums), ".counts": (Type.F32, np.ones((1, 1), np.float32))}
    tensors = {f"blk.{layer}.attn_qkv.weight{end}": entries[end] for layer in range(2) for end in entries}
    (path,) = write_foreign(tmp_path / "imatrix.gguf", tensors, {"general.type": "imatrix"})
    found = read_importance(path, open_gguf(plain("qwen2")))
    assert found.keys() == {f"blk.{layer}.attn_{part}.weight" for layer in range(2) for part in "qkv"}
    np.testing.assert_allclose(found["blk.1.attn_v.weight"], sums / sums.mean())


def test_fused_experts_cannot_be_streamed(plain, tmp_path, mxtile):
    done = mxtile("run", fuse(plain("qwen35moe"), tmp_path / "fused.gguf"), "-p", "Hi", "--moe-stream")
    assert done.status == 1 and "has fused gate and up experts" in done.err
