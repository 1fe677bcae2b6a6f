"""Offsets past 4 GiB, in files with holes and in memory that is never touched; and memory that stays flat."""

import json
import shutil
import struct
import tempfile
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.model import Tensor
from mxtile.formats.quant.table import MXFP6, Q8_0
from mxtile.native.cpu.binding import BoundOps, Pool
from mxtile.native.cpu.targets import SCALAR, best_cpu_target
from mxtile.native.engine import Span
from mxtile.native.operands import Buffer
from mxtile.native.ops import Embed, Experts, Project, Target
from mxtile.system.mapping import reserve_zeroed
from tests import scaling
from tests.gguf_edits import block_tensor, random_blocks, write_tensors
from tests.native.weights import random_weight
from tests.tiny_models import write_checkpoint

FAR = 1 << 32


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_hole(path, header, data):
    with path.open("wb") as file:
        file.write(header)
        file.seek(FAR, 1)
        file.write(data)
    return path


def moved_far(source):
    """The same GGUF, with every tensor 4 GiB further on."""
    reader, whole = gguf.GGUFReader(source), source.read_bytes()
    header = bytearray(whole[: reader.data_offset])
    for field in (tensor.field for tensor in reader.tensors):
        struct.pack_into("<Q", header, field.offset + sum(p.nbytes for p in field.parts[:-1]), field.parts[-1][0] + FAR)
    return with_hole(Path("far.gguf"), header, whole[reader.data_offset :])


def test_a_gguf_runs_streams_verifies_and_repacks_from_past_4_gib(mxtile, kilobytes):
    options = ("--recipe", "nvfp4", "--layout", "ggml", "-o", "near.gguf", "--json")  # The gguf package reads it.
    mxtile("quantize", write_checkpoint("in", "granitemoe"), "--calibration", "none", *options).json()
    far = moved_far(Path("near.gguf"))
    assert min(tensor.place.offset for tensor in open_gguf(far).tensors.values()) > FAR
    line = ("-p", "hello", "-n", 8, "--temp", 0, "--json")
    wanted = mxtile("run", "near.gguf", *line).json()["tokens"]
    assert len(set(wanted)) > 1 and mxtile("run", far, *line).json()["tokens"] == wanted
    assert mxtile("run", far, *line, "--moe-stream").json()["tokens"] == wanted
    found = mxtile("inspect", far, "--verify", "--json").json()
    assert found["verify"]["checksum"] == "match" and found["bytes"] > FAR
    for name in ("near", "far"):
        mxtile("repack", f"{name}.gguf", "--layout", "cpu", "-o", f"{name}-cpu.gguf", "--json").json()
    assert Path("far-cpu.gguf").read_bytes() == Path("near-cpu.gguf").read_bytes()


def test_a_checkpoint_is_read_from_past_4_gib(mxtile):
    path = shutil.copytree(write_checkpoint("near"), Path("far")) / "model.safetensors"
    whole = path.read_bytes()
    entries = json.loads(whole[8 : (end := 8 + int.from_bytes(whole[:8], "little"))])
    for entry in (entry for entry in entries.values() if "data_offsets" in entry):
        entry["data_offsets"] = [offset + FAR for offset in entry["data_offsets"]]
    with_hole(path, struct.pack("<Q", len(text := json.dumps(entries).encode())) + text, whole[end:])
    for name in ("near", "far"):
        mxtile("quantize", name, "--calibration", "none", "-o", f"{name}.gguf", "--json").json()
    assert Path("far.gguf").read_bytes() == Path("near.gguf").read_bytes()


def at_the_end(weight, **sizes):
    """A larger weight of zero bytes but for its last, which are this one's and lie past 4 GiB."""
    shape = [sizes.get(name, getattr(weight, name)) for name in ("experts", "rows", "columns")]
    data, body = reserve_zeroed(weight.layout.stored_bytes(shape)), weight.data[weight.layout.header_bytes :]
    assert data.size - body.size > FAR
    data[-body.size :] = body
    scales = {name: np.repeat(getattr(weight, name), shape[0]) for name in ("scales", "input_scales")}
    return replace(weight, data=data, **scales, **sizes)


def output(target, op, inputs, tokens=()):
    out, count = op.targets[0].out if isinstance(op, Project) else op.out, len(tokens) or len(inputs[op.source])
    buffers = inputs | {out: np.zeros((count, out.width), np.float32)}
    BoundOps(Pool(target, 2), [op], buffers).run([Span(tokens or [0] * count, 0)])
    return buffers[out]


@pytest.fixture(params=["scalar", "best"])
def target(request):
    return SCALAR if request.param == "scalar" else best_cpu_target()


@pytest.mark.parametrize("layout", MXFP6.layouts, ids=lambda layout: layout.name)
def test_the_engine_finds_a_row_past_4_gib_of_its_table(target, layout):
    near, out, rows = random_weight(np.random.default_rng(0), MXFP6, 16, 2048, 1, layout), Buffer("out", 2048), 3 << 20
    wanted = output(target, Embed(out, near), {}, [3, 15])
    assert wanted.any()
    assert (output(target, Embed(out, at_the_end(near, rows=rows)), {}, [rows - 13, rows - 1]) == wanted).all()


@pytest.mark.oracle
def test_the_engine_finds_an_expert_past_4_gib_of_its_tensor(target):
    rng, source, out = np.random.default_rng(0), Buffer("source", 2368), Buffer("out", 2368)
    near = random_weight(rng, MXFP6, 2368, 2368, layout=MXFP6.layouts[1])
    for count in (1, 20):
        rows, found = rng.standard_normal((count, 2368), np.float32), []
        for weight in (near, at_the_end(near, experts=1024)):
            router, logits = (
                Buffer("router", weight.experts),
                np.tile(np.arange(weight.experts, dtype="f4"), (count, 1)),
            )
            found.append(output(target, Experts(out, source, router, *[weight] * 3, 1), {source: rows, router: logits}))
        assert found[0].any() and (found[0] == found[1]).all()


@pytest.mark.full
@pytest.mark.parametrize("count", [1, 20])
def test_a_product_reaches_rows_past_4_gib(count):
    rng, source = np.random.default_rng(0), Buffer("source", 8192)
    near = random_weight(rng, MXFP6, 64, 8192, layout=MXFP6.layouts[1])
    blank = replace(near, data=np.zeros_like(near.data))  # In this layout, zero bytes are weights of -7.5 x 2^-127.
    inputs = {source: rng.standard_normal((count, 8192), np.float32)}
    wanted, rest, found = (
        output(best_cpu_target(), Project(source, (Target(Buffer("out", w.rows), w),)), inputs)
        for w in (near, blank, at_the_end(near, rows=700_032))
    )
    assert wanted.any() and (found[:, -64:] == wanted).all()
    assert np.abs(rest).max() < 1e-30 and (found[:, :-64] == rest[:, :1]).all()


@pytest.mark.full
def test_a_file_of_more_than_4_gib_is_written_and_repacked(mxtile):
    """It takes 9 GB of disk."""
    shape, layout = (1 << 20, 4096), Q8_0.layouts[0]
    zeros = Tensor("zeros.weight", shape, Q8_0, layout, reserve_zeroed(layout.stored_bytes(shape)).view)
    last = block_tensor("last.weight", MXFP6, *random_blocks(MXFP6, (32, 128)))
    source, out = write_tensors(Path("large.gguf"), zeros, last), Path("out.gguf")
    try:
        assert mxtile("repack", source, "--layout", "cpu", "-o", out, "--json").json()["bytes"] > FAR
        assert mxtile("inspect", out, "--verify", "--json").json()["verify"]["checksum"] == "match"
        wanted = open_gguf(write_tensors(Path("small.gguf"), last)).values(last.name)
        assert (open_gguf(out).values(last.name) == wanted).all()
    finally:
        source.unlink()
        out.unlink(missing_ok=True)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("config", "grown", "jobs"),
    [
        (
            scaling.deeper(0.1) | {"vocab_size": 8192},
            {"num_hidden_layers": 16},
            ["export", "quantize", "repack", "verify"],
        ),
        (scaling.more_experts(1) | {"intermediate_size": 64}, {"num_local_experts": 32}, ["calibrated"]),
    ],
    ids=["layers", "experts"],
)
def test_memory_does_not_follow_the_model(tmp_path, config, grown, jobs):
    """The larger files have 115 MB more of weights, or 200 MB more of moments and metrics."""

    def peaks(config):
        with tempfile.TemporaryDirectory(dir=tmp_path) as folder:
            return np.array([peak for *_, peak in scaling.run_jobs(Path(folder), config, jobs, 1)])

    small, large = peaks(config), peaks(config | grown)
    assert len(small) == len(jobs) and (large - small).max() < 40e6, (small, large)
