import tempfile
import tracemalloc

import numpy as np
import pytest

from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.native.backends import select_backend
from mxtile.native.engine import Limits
from mxtile.runtime.engine_options import EngineOptions
from mxtile.runtime.evaluation import scoring
from mxtile.runtime.evaluation.evaluator import Evaluation
from mxtile.runtime.model import Model
from mxtile.runtime.sources import open_source
from tests.native.programs import open_sequences
from tests.tiny_tokenizer import CORPUS

SCALAR = select_backend("scalar")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(CORPUS * 8)
    return tmp_path / "text"


@pytest.fixture
def checkpoint(tiny_gguf):
    return str(tiny_gguf.parent / "llama")


@pytest.mark.parametrize(("context", "batch"), [(16, 512), (15, 4)])
def test_the_figures_are_those_of_decoding_token_by_token(tiny_gguf, checkpoint, text, monkeypatch, context, batch):
    monkeypatch.setattr(scoring, "BLOCK_LOGITS", 1200)
    model, reference = Model.load(tiny_gguf), Model.of(open_source(checkpoint))
    ids = np.reshape(Tokenizer(model.file).encode_prompt(CORPUS)[: 3 * context], (3, context))
    ids[:, 0] = 0

    def logs(which):
        with open_sequences(SCALAR, which.program, Limits(context)) as engine:
            logits = np.float64([[engine.forward([int(t)], at)[0].copy() for at, t in enumerate(row)] for row in ids])
        return (logits - np.logaddexp.reduce(logits, -1, keepdims=True))[:, context // 2 : -1]

    q, p = logs(model), logs(reference)
    evaluation, on_one_thread = (
        Evaluation(
            [tiny_gguf], text, checkpoint, EngineOptions(batch=batch, threads=threads), context=context, chunks=3
        )
        for threads in (2, 1)
    )
    (result,) = evaluation.run(SCALAR)
    losses = -np.take_along_axis(q, ids[:, context // 2 + 1 :, None], -1)
    assert result.figures.ppl == pytest.approx(np.exp(losses.mean()), rel=1e-3)
    assert result.figures.kld_mean == pytest.approx((np.exp(p) * (p - q)).sum(-1).mean(), rel=1e-2)
    assert on_one_thread.run(SCALAR) == [result]


def test_models_that_do_not_fit_together_still_share_one_run_of_the_reference(
    tiny_gguf, checkpoint, text, tmp_path, monkeypatch
):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    opened, reports = [], []

    class Counting:
        is_cpu = True

        def open(self, programs, limits):
            opened.append(programs[0].ops[0].table.format.name)
            return SCALAR.open(programs, limits)

    evaluation = Evaluation([tiny_gguf] * 2, text, checkpoint, EngineOptions(), context=16, chunks=2)
    together = evaluation.run(Counting())
    apart = evaluation.run(Counting(), memory=1, progress=lambda done, total, step: reports.append(done / total))
    assert opened == ["mxfp6", "mxfp6", "bf16", "bf16", "mxfp6", "mxfp6"]
    for one, other in zip(together, apart, strict=True):
        assert vars(other.figures) == pytest.approx(vars(one.figures), rel=0.01)
    assert (reports, reports[-1], list(scratch.iterdir())) == (sorted(reports), 1, [])


def test_memory_does_not_grow_with_the_logits(tiny_gguf, text, tmp_path):
    def peak(chunks, reference, save=None):
        evaluation = Evaluation([tiny_gguf], text, str(reference), EngineOptions(), context=32, chunks=chunks)
        tracemalloc.start()
        try:
            evaluation.run(select_backend(), save=save, force=True)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    saved = tmp_path / "a.kld"
    for arguments in ((tiny_gguf, saved), (saved,)):
        few, many = peak(2, *arguments), peak(30, *arguments)
        assert many - few < saved.stat().st_size / 4


def test_an_interrupted_run_leaves_no_file(tiny_gguf, text, tmp_path):
    def interrupt(done, total, step):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Evaluation([], text, str(tiny_gguf), EngineOptions(), context=16).run(
            SCALAR, save=tmp_path / "a.kld", progress=interrupt
        )
    assert list(tmp_path.iterdir()) == [text]
