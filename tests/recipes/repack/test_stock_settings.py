from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.settings import Settings
from mxtile.native.ops import Attention
from mxtile.recipes.quantize import quantize
from mxtile.recipes.repack import stock_rope
from mxtile.recipes.repack.repacking import repack
from mxtile.recipes.repack.stock_settings import export_changes
from mxtile.runtime.architectures import build_program, trained_context
from mxtile.runtime.architectures.rope import rope_frequencies
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.export_cases import REFUSED, RESTATED, WINDOW, YARN
from tests.gguf_edits import overwrite, write_tensors
from tests.runtime.variants import MISTRAL
from tests.tiny_models import write_checkpoint


def unquantized(folder, name, **options):
    return quantize(str(folder), folder / name, recipe="bf16", **options)


@pytest.mark.parametrize("name", RESTATED)
def test_a_restated_export_computes_the_same_and_leads_back(tmp_path, name):
    tile = unquantized(write_checkpoint(tmp_path, **RESTATED[name]), "tile.gguf")
    export = repack(tile.output, tmp_path / "export.gguf", "ggml")
    assert tile.loads_in == ["mxtile"] and "llama.cpp" in export.loads_in
    before, after = open_gguf(tile.output), open_gguf(export.output)
    assert trained_context(after) == (WINDOW if "window" in name else 256)
    assert not export_changes(after).cause
    ours, theirs = ([op for op in build_program(m).ops if isinstance(op, Attention)] for m in (before, after))
    assert (theirs[0].scale, theirs[0].window) == (ours[0].scale, ours[0].window)
    np.testing.assert_allclose(theirs[0].rope.frequencies, ours[0].rope.frequencies, rtol=1e-6)
    for layout, wanted in (("tile", tile), ("ggml", export)):
        assert repack(export.output, tmp_path / layout, layout).output.read_bytes() == wanted.output.read_bytes()


def test_quantize_restates_as_repack_does_and_undoes_it_in_its_source(tmp_path, caplog):
    folder = write_checkpoint(tmp_path, **RESTATED["mixtral-window-betas"])
    tile, direct = unquantized(folder, "tile.gguf").output, unquantized(folder, "direct.gguf", layout="ggml")
    assert f"the export's context is the window: {WINDOW} tokens" in caplog.text
    assert repack(tile, tmp_path / "export.gguf", "ggml").output.read_bytes() == direct.output.read_bytes()
    assert unquantized(folder, "dry.gguf", layout="ggml", dry_run=True).bytes == direct.bytes
    assert quantize(str(direct.output), tmp_path / "again.gguf", recipe="bf16").output.read_bytes() == tile.read_bytes()


def test_an_older_file_gets_the_keys_that_llama_cpp_needs_for_its_text(tmp_path):
    model = open_gguf(unquantized(write_checkpoint(tmp_path), "new.gguf").output)
    keys = {**model.metadata, "tokenizer.ggml.pre": "default", "general.sampling.temp": 0.5}
    old = write_tensors(tmp_path / "old.gguf", *model.tensors.values(), metadata=keys)
    export = repack(old, tmp_path / "export.gguf", "ggml").output
    assert repack(export, tmp_path / "back.gguf", "tile").output.read_bytes() == old.read_bytes()
    direct = (quantize(str(p), p.with_suffix(".q8"), recipe="q8_0", layout="ggml").output for p in (old, export))
    for metadata in (open_gguf(path).metadata for path in (export, *direct)):
        assert (metadata["tokenizer.ggml.pre"], metadata["general.sampling.top_k"]) == ("gpt-2", 0)


def test_the_source_of_a_restated_export_is_still_checked(tmp_path):
    tile = unquantized(write_checkpoint(tmp_path, **RESTATED["llama-betas"]), "tile.gguf").output
    overwrite(tile, "blk.1.ffn_up.weight", 12, b"\x55")
    with pytest.raises(MxtileError, match="damaged"):
        repack(tile, tmp_path / "export.gguf", "ggml")


@pytest.mark.parametrize("name", REFUSED)
def test_what_llama_cpp_cannot_compute_is_refused_before_any_work(tmp_path, name):
    settings, cause = REFUSED[name]
    tile = unquantized(folder := write_checkpoint(tmp_path, **settings), "tile.gguf")
    assert tile.loads_in == ["mxtile"] and cause in tile.obstacles["llama.cpp"]
    files, options = set(tmp_path.iterdir()), {"progress": lambda *_: pytest.fail("work began")}
    for dry_run in (False, True):
        with pytest.raises(MxtileError, match=f"cannot be exported: .*{cause}"):
            quantize(str(folder), tmp_path / "export.gguf", layout="ggml", dry_run=dry_run, **options)
    with pytest.raises(MxtileError, match=f"tile.gguf cannot be exported: .*{cause}"):
        repack(tile.output, tmp_path / "export.gguf", "ggml", **options)
    assert set(tmp_path.iterdir()) == files


@pytest.mark.parametrize(
    "settings",
    [
        MISTRAL | {"sliding_window": 256},
        {"architecture": "gemma3"},
        {"architecture": "qwen3", "rope_scaling": YARN | {"beta_fast": 33.0, "attention_factor": 0.9}},
    ],
    ids=["a window as long as the context", "gemma's window", "betas that slow the same pairs"],
)
def test_what_llama_cpp_gets_right_is_left_alone(tmp_path, settings):
    assert not export_changes(open_source(str(write_checkpoint(tmp_path, **settings)))).cause


def test_a_capped_context_does_not_become_yarns_original_one(tmp_path):
    model = open_source(str(write_checkpoint(tmp_path, **RESTATED["mistral-window"], rope_scaling=YARN)))
    keys = {key: value for key, value in model.metadata.items() if "original_context" not in key}
    changed = export_changes(replace(model, metadata=keys)).keys
    assert changed == {"context_length": WINDOW, "rope.scaling.original_context_length": 256}


def test_betas_in_the_default_ratio_always_have_an_equivalent_context():
    rng = np.random.default_rng(0)
    for _ in range(40):
        rotated, slow = 16 * int(rng.integers(1, 9)), float(np.exp(rng.uniform(-2, 2)))
        plain = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.freq_base": 10 ** rng.uniform(4, 7)}
        plain |= {stock_rope.ORIGINAL_CONTEXT: int(rng.integers(2048, 40000))}
        keys = Settings(Path(), plain | dict(zip(stock_rope.RAMP_KEYS, (32 * slow, slow), strict=True)))
        found = Settings(Path(), plain | {stock_rope.ORIGINAL_CONTEXT: stock_rope.equivalent_context(keys, rotated)})
        np.testing.assert_allclose(*(rope_frequencies(k, rotated, None) for k in (found, keys)), rtol=1e-6)


@pytest.mark.parametrize(
    ("sections", "stated"),
    [([11, 11, 10, 0], None), ([16, 8, 8, 0], [11, 11, 10, 0]), ([0] * 4, [11, 11, 10, 0]), (None, [11, 11, 10, 0])],
)
def test_sections_that_leave_a_pair_unturned_are_evened(sections, stated):
    keys = Settings(Path(), {stock_rope.SECTIONS: sections and np.int32(sections)})
    assert [found.tolist() for found in stock_rope.section_keys(keys, 64).values()] == ([stated] if stated else [])


@pytest.mark.parametrize("added", ["llama.context_length", 3, ["token_embd.weight"]])
def test_a_record_of_something_that_no_export_adds_is_refused(tmp_path, tiny_gguf, added):
    model = open_gguf(tiny_gguf)
    keys = {**model.metadata, "mxtile.original.added": added}
    with pytest.raises(MxtileError, match=r"mxtile\.original keys"):
        repack(write_tensors(tmp_path / "a.gguf", *model.tensors.values(), metadata=keys), tmp_path / "b.gguf", "cpu")
