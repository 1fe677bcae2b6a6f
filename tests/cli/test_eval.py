import csv
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest

from mxtile.cli.main import execute
from mxtile.runtime.evaluation import evaluator
from mxtile.runtime.model import Model
from tests.tiny_models import write_checkpoint
from tests.tiny_tokenizer import CORPUS, write_sentencepiece_tokenizer


@pytest.fixture(scope="module")
def files(tiny_gguf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    shutil.copy(tiny_gguf, folder / "six.gguf")
    checkpoint = shutil.copytree(tiny_gguf.parent / "llama", folder / "checkpoint")
    write_checkpoint(folder / "smaller")
    write_sentencepiece_tokenizer(write_checkpoint(folder / "pieces", vocab_size=400))
    for name, text in {"text": CORPUS, "other": CORPUS.replace("lazy", "idle"), "short": "the dog"}.items():
        (folder / name).write_text(text)
    assert (
        execute(
            ["quantize", str(checkpoint), "--calibration", "none", "--recipe", "nvfp4", "-o", str(folder / "four.gguf")]
        )
        == 0
    )
    saving = ["--reference", checkpoint, "--save-reference", folder / "saved.kld", "-c", 16, "--chunks", 4]
    assert execute(["eval", "--text", *map(str, (folder / "text", *saving))]) == 0
    (folder / "cut.kld").write_bytes((folder / "saved.kld").read_bytes()[:-9])
    (folder / "link.png").hardlink_to(folder / "text")
    return folder


@pytest.fixture
def evaluate(mxtile, files, monkeypatch):
    monkeypatch.chdir(files)
    return lambda line, *more: mxtile("eval", "--text", "text", *line.split(), *more)


def test_json(evaluate, backend):
    found = evaluate("six.gguf four.gguf --reference six.gguf -c 16 --chunks 3 --json --backend", backend.name).json()
    assert (found["chunks"], found["context"], found["scored_tokens"], found["backend"]) == (3, 16, 21, backend.name)
    same, other = found["results"]
    assert (same["model"], same["ppl_ratio"], same["kld_max"], same["same_top"]) == ("six.gguf", 1, 0, 1)
    assert 0 < other["kld_median"] < other["kld_p99"] < other["kld_p999"] < other["kld_max"]
    assert (other["reference_ppl"], other["bytes"]) == (same["ppl"], Path("four.gguf").stat().st_size)


def test_every_format_has_the_same_figures(evaluate):
    line = "six.gguf four.gguf --reference saved.kld --format"
    results = evaluate(line, "json").json()["results"]
    rows = list(csv.DictReader(evaluate(line, "csv").out.splitlines()))
    assert rows == [{key: "" if value is None else str(value) for key, value in one.items()} for one in results]
    head, _, *body = evaluate(line, "md").out.splitlines()
    table = evaluate(line, "table").out.splitlines()
    assert [row.replace("|", " ").split() for row in (head, *body)] == [row.split() for row in table]
    assert evaluate(line, "md", "--json").status == 2


def test_without_a_reference_there_is_only_perplexity(evaluate):
    outcome = evaluate("six.gguf -c 16 --chunks 99 --json")
    (result,) = outcome.json()["results"]
    assert result["ppl"] > 1 and result["kld_mean"] is result["kld_p99"] is result["same_top"] is None
    assert "of the 99 chunks" in outcome.err
    head, row = evaluate("six.gguf -c 16").out.splitlines()
    assert "KLD" not in head and f"{result['ppl']:.4f}" in row


@pytest.mark.parametrize(("stored", "live"), [("", "--chunks 4"), ("--chunks 2", "--chunks 2")])
def test_a_saved_reference_gives_the_checkpoints_figures(evaluate, stored, live):
    (expected,) = evaluate(f"four.gguf --reference checkpoint -c 16 {live} --json").json()["results"]
    (found,) = evaluate(f"four.gguf --reference saved.kld {stored} --json").json()["results"]
    for key in ("model", "hit_rate", "dropped_share"):
        assert found.pop(key) == expected.pop(key)
    assert found == pytest.approx(expected, rel=2e-3)


def test_the_gate_names_the_models_that_miss_it_after_the_table(evaluate):
    line = "six.gguf four.gguf --reference saved.kld"
    low, high = (result["kld_mean"] for result in evaluate(line, "--json").json()["results"])
    missed = evaluate(line, "--max-kld", low)
    assert (missed.status, "four.gguf" in missed.err, "six.gguf" in missed.err) == (3, True, False)
    assert [f"{high:.6f}" in row for row in missed.out.splitlines()] == [False, False, True]
    assert evaluate(line, "--max-kld", high).status == 0


def test_the_plot(evaluate, tmp_path):
    line, path = "six.gguf four.gguf --reference saved.kld --plot", tmp_path / "a.svg"
    assert evaluate(line, path).status == 0
    first = path.read_text()
    assert all(f">{words}<" in first for words in ("six.gguf", "four.gguf", "Mean KL divergence"))
    assert (evaluate(line, path, "--force").status, path.read_text()) == (0, first)


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("six.gguf --reference smaller", 1, "different vocabularies: 400 and 299 tokens"),
        ("six.gguf --reference pieces", 1, "different vocabularies: token"),
        ("six.gguf --text short -c 16", 1, "short is too short"),
        ("six.gguf --text absent", 1, "cannot read absent"),
        ("six.gguf --text four.gguf", 1, "UTF-8"),
        ("six.gguf --reference saved.kld --text other", 1, "another text"),
        ("six.gguf --reference saved.kld -c 32", 1, "context of 16, not 32"),
        ("six.gguf --reference saved.kld --chunks 5", 1, "holds 4 chunks"),
        ("six.gguf --reference cut.kld", 1, "not a whole logits file"),
        ("six.gguf --reference absent.kld", 1, "no such file"),
        ("six.gguf --reference other", 1, "neither a GGUF nor a logits file"),
        ("six.gguf --reference saved.kld --save-reference new.kld", 1, "needs a checkpoint or a GGUF"),
        ("--reference saved.kld --save-reference new.kld", 1, "logits file already"),
        ("six.gguf -c 16 --reference checkpoint --save-reference saved.kld", 1, "already exists"),
        ("six.gguf -c 16 --reference checkpoint --save-reference six.gguf --force", 1, "one of the input files"),
        ("-c 16 --reference checkpoint --save-reference checkpoint/config.json --force", 1, "one of the input files"),
        ("six.gguf --reference saved.kld --plot link.png --force", 1, "another output with --plot"),
        ("six.gguf --reference saved.kld --plot absent/a.png", 1, "no folder"),
        ("six.gguf --reference saved.kld --plot a.doc", 1, "should end in"),
        ("six.gguf --reference saved.kld --plot a.png", 1, "pip install matplotlib"),
        ("six.gguf --reference checkpoint --plot a.png --save-reference a.png", 2, "the same file"),
        ("six.gguf --max-kld 0", 2, "needs --reference"),
        ("six.gguf --reference saved.kld --max-kld nan", 2, "should be a number"),
        ("--reference checkpoint", 2, "at least one"),
    ],
)
def test_bad_input_is_refused_before_any_model_runs(evaluate, files, monkeypatch, line, status, cause):
    def state():
        return {path: path.stat().st_mtime_ns for path in files.rglob("*")}

    monkeypatch.delattr(Model, "open")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    before, outcome = state(), evaluate(line)
    assert (outcome.status, outcome.out, state()) == (status, "", before)
    assert cause in outcome.err


def test_a_logits_file_of_a_text_whose_crlf_was_kept(evaluate, files, tmp_path, monkeypatch):
    """As llama-perplexity writes one."""
    (tmp_path / "crlf").write_bytes(CORPUS.replace(" ", "\r\n", 9).encode())
    common = "--text", tmp_path / "crlf", "-c", 16, "--chunks", 2
    with monkeypatch.context() as patch:
        patch.setattr(evaluator, "read_chunks", partial(evaluator.read_chunks, keep_line_ends=True))
        assert evaluate("--reference six.gguf --save-reference", tmp_path / "a.kld", *common).status == 0
    (result,) = evaluate("six.gguf --json --reference", tmp_path / "a.kld", *common).json()["results"]
    assert result["kld_mean"] < 1e-4


def test_the_cache_type_applies_to_the_models_and_not_to_the_reference(evaluate):
    line = "six.gguf --reference six.gguf -c 16 --chunks 3 --json --cache-type"
    reports = [evaluate(line, kind).json() for kind in ("f16", "q8_0", "q4_0")]
    assert [report["cache_type"] for report in reports] == ["f16", "q8_0", "q4_0"]
    exact, fine, coarse = (report["results"][0] for report in reports)
    assert exact["kld_mean"] == 0 < fine["kld_mean"] < coarse["kld_mean"]
    assert exact["reference_ppl"] == coarse["reference_ppl"]
    assert evaluate(line, "q5_0").status == 2


def test_special_tokens_are_text_unless_they_are_to_be_parsed(evaluate, files):
    (files / "chat").write_text("<|im_end|>" * 64)
    line = "six.gguf --text chat -c 16 --json"
    assert evaluate(line, "--parse-special").json()["chunks"] == 4 < evaluate(line).json()["chunks"]
