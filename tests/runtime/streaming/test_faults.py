import logging
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType

from mxtile.formats.gguf.reader import open_gguf
from mxtile.native.backends import select_backend
from mxtile.native.engine import Limits
from mxtile.recipes.quantize import quantize
from mxtile.runtime import model as model_module
from mxtile.runtime.model import Model
from mxtile.runtime.streaming import opening
from mxtile.runtime.streaming.settings import Streaming
from mxtile.system.errors import MxtileError
from tests.foreign_files import requantize
from tests.tiny_models import write_checkpoint

pytestmark = pytest.mark.usefixtures("kilobytes")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")


@pytest.fixture
def path(tiny_mixture, tmp_path):
    return Path(shutil.copy(tiny_mixture, tmp_path))


def opened(path, streaming):
    return Model.load(path).open(select_backend(), Limits(64, 16, 2), streaming=streaming)


def decode(context):
    for token in range(30):
        context.extend([token])


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("within", [None, 0, 30001])
@pytest.mark.posix
def test_a_file_cut_short_while_in_use(path, overlap, within):
    last = open_gguf(path).tensors["blk.2.ffn_down_exps.weight"].place.offset
    with opened(path, Streaming(150, overlap=overlap)) as context:
        context.extend([1, 2, 3])
        os.truncate(path, 0 if within is None else last + within)
        for _ in range(2):
            with pytest.raises(MxtileError, match=r"mixture\.gguf has been cut short while in use"):
                decode(context)


@pytest.mark.posix
def test_a_file_cut_short_before_its_dense_weights_are_read(path):
    model = Model.load(path)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(MxtileError, match="cut short while in use"):
        model.open(select_backend(), Limits(64), streaming=Streaming())


@pytest.mark.posix
def test_a_read_that_fails(path, tmp_path):
    with opened(path, Streaming(150)) as context:
        folder = os.open(tmp_path, os.O_RDONLY)
        os.dup2(folder, *context.store._files)
        os.close(folder)
        with pytest.raises(MxtileError, match=r"cannot read .*mixture\.gguf at byte \d+: Is a directory"):
            decode(context)


@pytest.mark.posix
def test_a_file_replaced_before_it_is_opened_again(path, tmp_path):
    model = Model.load(path)
    Path(shutil.copy(path, tmp_path / "new")).replace(path)
    with pytest.raises(MxtileError, match="has changed while in use"):
        model.open(select_backend(), Limits(64), streaming=Streaming())


@pytest.mark.posix
def test_a_file_rewritten_in_place(path):
    with opened(path, Streaming(150)) as context:
        context.extend([1, 2, 3])
        path.write_bytes(bytes(path.stat().st_size))
        os.utime(path, (1, 1))
        with pytest.raises(MxtileError, match="has changed while in use"):
            context.extend([4])


@pytest.mark.posix
def test_a_file_removed_while_in_use_is_still_read(path):
    with opened(path, Streaming(150)) as context:
        path.unlink()
        decode(context)
        assert context.counters().misses > 30


@on_linux
def test_closing_ends_the_threads_and_closes_the_file(path):
    def count(kind):
        return len(list(Path("/proc/self", kind).iterdir()))

    with opened(path, Streaming(150, io_threads=7)) as context:
        context.extend([1])
        threads, files = count("task"), count("fd")
    assert count("fd") < files
    assert any(count("task") <= threads - 7 or os.sched_yield() for _ in range(10000))


def test_a_dense_model(tiny_gguf):
    with pytest.raises(MxtileError, match="is a dense model"):
        opened(tiny_gguf, Streaming())


def test_a_type_without_kernels(tmp_path):
    folder = write_checkpoint(tmp_path / "in", "granitemoe", hidden_size=256)
    source = quantize(str(folder), tmp_path / "a.gguf", recipe="bf16").output
    with pytest.raises(MxtileError, match="has tensors in tq2_0, which are converted in memory"):
        opened(requantize(source, tmp_path / "theirs.gguf", GGMLQuantizationType.TQ2_0), Streaming())


def test_a_cache_too_small_for_two_experts(path):
    with pytest.raises(MxtileError, match=r"73 MB is too small .* takes 74 MB, and to hold all 1328 MB"):
        opened(path, Streaming(73))


def test_the_automatic_size_follows_the_memory(path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "mxtile")
    monkeypatch.setattr(opening, "WORKING_BYTES", 0)
    sizes = []
    for memory in (700_000, 1_000_000, 10**9):
        monkeypatch.setattr(opening, "memory_bytes", lambda memory=memory: memory)
        with opened(path, Streaming()) as context:
            sizes.append(context.store.bytes)
            assert f"(auto) holds {context.store.slots} of the 36 experts" in caplog.text
    dense = sum(tensor.stored_bytes for name, tensor in open_gguf(path).tensors.items() if "_exps" not in name)
    assert sizes[0] < 700_000 - dense < sizes[1] < 1_000_000 - dense and sizes[2] == 36 * 36864

    monkeypatch.setattr(opening, "memory_bytes", lambda: dense)
    with pytest.raises(MxtileError, match="leaves no room for a cache of experts"):
        opened(path, Streaming())
    with opened(path, Streaming(500)):
        assert "a cache of 500 MB may not fit" in caplog.text


def test_an_open_ended_reply_leaves_scarce_memory_to_the_experts(path, monkeypatch):
    model = replace(Model.load(path), trained_context=100_000)
    for tokens, room in ((100, 512), (2000, 2000), (10**6, 8192)):
        monkeypatch.setattr(model_module, "memory_bytes", lambda tokens=tokens: 8 * model.program.cache_bytes(tokens))
        assert model.context_size(None, 10, None, is_streamed=True) == 10 + room
        assert model.context_size(None, 10, 5000, is_streamed=True) == 5010


def test_a_model_that_does_not_fit_is_pointed_to_streaming(path, tiny_gguf, monkeypatch, caplog):
    opened(path, None).sequences.close()
    assert not caplog.text
    monkeypatch.setattr(model_module, "memory_bytes", lambda: 100_000)
    with opened(tiny_gguf, None):
        assert "Try a smaller recipe" in caplog.text and "--moe-stream" not in caplog.text
    with opened(path, None) as context:
        assert "--moe-stream keeps only some" in caplog.text
        decode(context)
